"""Runs of tiny models in processes of their own, forked from a server that has already imported torch."""

import contextlib
import json
import multiprocessing
import os
import resource
import signal
import socket
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from rlkit.cli.main import main
from rlkit.training.signals import StopSignal

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["rlkit.training", "rlkit.cli.main", "peft", "transformers.models.llama"])

REWARDS = """
import os, random, time, numpy, torch

def vowels(completions, **_):
    return [sum(c in "aeiouAEIOU" for c in x) for x in completions]

def constant(completions, **_):
    return [1.0] * len(completions)

def noisy(completions, **_):
    noise = random.random() + numpy.random.rand() + torch.rand(()).item()
    return [x * noise for x in vowels(completions)]

def gated(completions, trainer_state, **_):
    '''While the file "<step>.hang" or "<step>.die" lies beside this one, that step does so.'''
    gate = os.path.join(os.path.dirname(__file__), str(trainer_state.global_step + 1))
    while os.path.exists(gate + ".hang"):
        open(gate + ".reached", "w").close()
        time.sleep(0.02)
    if os.path.exists(gate + ".die") and os.environ["RANK"] == "1":
        os._exit(7)
    return vowels(completions)
"""


def tiny_flags(model_folder, scratch, recipe="grpo", reward="vowels", **flags):
    """The command line of a small run. Its data and rewards are written to ``scratch``."""
    (scratch / "rewards.py").write_text(REWARDS)
    (scratch / "data.jsonl").write_text("".join(json.dumps({"prompt": f"Say {i}" + "!" * i}) + "\n" for i in range(7)))
    own = {"model": model_folder, "data": scratch / "data.jsonl", "reward": reward and f"{scratch}/rewards.py:{reward}"}
    own |= {"dtype": "float32", "device": "cpu", "learning_rate": 1e-3, "max_steps": 4}
    own |= {"prompts_per_step": 3, "num_generations": 4, "max_completion_length": 6}
    return [
        recipe,
        *(x for name, value in (own | flags).items() if value is not None for x in (f"--{name}", str(value))),
    ]


def start(function, *args, log, env=None):
    process = _CONTEXT.Process(target=_run, args=(function, args, str(log), env or {}))
    process.start()
    return process


def start_command(argv, log):
    return start(main, [str(word) for word in argv], log=log)


def with_small_files(argv):
    """A limit on a file's size fails a write as a full disk does. The tiny model fits, and its checkpoint does not."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))
    main(argv)


def interrupt_twice():
    with StopSignal().listening():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        time.sleep(60)


def finish(process, seconds=300):
    """The exit code. A process that is late is killed, and fails the test."""
    process.join(seconds)
    late = process.is_alive()
    process.kill()
    assert not late
    return process.exitcode


def start_ranks(count, function, *args, log):
    """With the variables that torchrun sets, on the CPU."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "CUDA_VISIBLE_DEVICES": ""}
    own = [env | {"WORLD_SIZE": count, "RANK": rank, "LOCAL_RANK": rank} for rank in range(count)]
    return [start(function, *args, log=log, env=variables) for variables in own]


def run_ranks(count, function, *args, log):
    codes = [finish(process) for process in start_ranks(count, function, *args, log=log)]
    assert codes == [0] * count, Path(log).read_text()[-4000:]


def wait_for(condition, seconds=60, pause=0.005):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def steps_logged(folder):
    path = folder / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def untimed(folder, name="metrics.jsonl"):
    return [{k: v for k, v in line.items() if "time" not in k and "second" not in k} for line in lines(folder / name)]


def final_weights(folder):
    (path,) = (folder / "final").glob("*.safetensors")
    return torch.cat([weight.flatten() for _, weight in sorted(load_file(path).items())])


def assert_same_run(folder, expected):
    assert torch.equal(final_weights(folder), final_weights(expected))
    for path in [*expected.glob("*.jsonl"), *expected.glob("eval/*")]:
        assert untimed(folder, path.relative_to(expected)) == untimed(expected, path.relative_to(expected))


def _run(function, args, log, env):
    os.environ.update({name: str(value) for name, value in env.items()})
    torch.set_num_threads(1)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    with contextlib.redirect_stdout(sys.stderr):
        function(*args)
