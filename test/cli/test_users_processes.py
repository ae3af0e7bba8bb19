"""Whole runs whose rewards start processes, crash, or never end."""

import json
import signal
import subprocess
import sys

import pytest
from launch import finish, start_command, tiny_flags, wait_for

pytestmark = pytest.mark.slow

PLUGIN = """
import ctypes, multiprocessing, pathlib, time

def check(text):
    return 1.0

def pooled(completions, context=multiprocessing):
    with context.Pool(1) as pool:
        return pool.map_async(check, completions).get(60)

def spawned(completions):
    return pooled(completions, multiprocessing.get_context("spawn"))

def forked(completions):
    verdict = multiprocessing.Value("d", 0)
    def run():
        verdict.value = 1
        time.sleep(600)
    child = multiprocessing.Process(target=run)
    child.start()
    while child.is_alive() and not verdict.value:
        time.sleep(0.01)
    child.terminate()
    child.join(20)
    return [verdict.value * (not child.is_alive())] * len(completions)

def crashes(completions):
    ctypes.string_at(0)

def hogs(completions, trainer_state):
    if trainer_state.global_step >= 2:
        pathlib.Path(__file__).with_name("reached").touch()
        eval("9**9**9")
    return list(range(len(completions)))
"""


def flags(model_folder, folder, *rewards, **more):
    (folder / "own_code.py").write_text(PLUGIN)
    argv = tiny_flags(model_folder, folder, reward=None, output_dir=folder / "run", **more)
    return [*argv, "--reward", *(f"{folder}/own_code.py:{name}" for name in rewards)]


def test_rewards_may_check_in_child_processes(model_folder, tmp_path):
    names = ["pooled", "spawned", *["forked"] * (sys.version_info < (3, 14))]
    argv = flags(model_folder, tmp_path, *names, max_steps=1, prompts_per_step=1)
    subprocess.run([sys.executable, "-m", "rlkit", *argv], check=True, timeout=300)
    metrics = json.loads((tmp_path / "run/metrics.jsonl").read_text())
    assert metrics["reward"] == len(names)


def test_a_segfault_says_where(model_folder, tmp_path):
    assert finish(start_command(flags(model_folder, tmp_path, "crashes"), tmp_path / "log")) == -signal.SIGSEGV
    assert 'own_code.py", line 28 in crashes' in (tmp_path / "log").read_text()


def test_sigterm_stops_and_saves_an_async_run_whose_reward_holds_the_gil(model_folder, tmp_path):
    process = start_command(flags(model_folder, tmp_path, "hogs", max_staleness=1, max_steps=9), tmp_path / "log")
    wait_for((tmp_path / "reached").exists)
    process.terminate()
    assert finish(process, 60) == 128 + signal.SIGTERM
    assert any((tmp_path / "run/checkpoints").iterdir())


FREEZE = """
from rlkit import background
background.watchdog._LEAST_FREEZE = 0.5
background.call_reward(background.threadsafe(lambda: eval("9**9**9")), timeout=0.5).result()
"""


def test_a_process_that_a_thread_has_frozen_ends_and_says_where():
    ended = subprocess.run([sys.executable, "-c", FREEZE], capture_output=True, text=True, timeout=120)
    assert ended.returncode == -signal.SIGPROF and "in <lambda>" in ended.stderr
