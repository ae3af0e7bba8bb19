"""``--env file.py:name``, in a run and in ``rlkit eval``."""

import json

import pytest

from rlkit.cli.main import main

ENVS = """
import rlkit
from rlkit.envs import Mixture


class Seeded:
    def __init__(self, split="any"):
        pass

    def reset(self, task):
        return str(task.seed)

    def step(self, message):
        return rlkit.Step(reward=len(message["content"]), done=True)


def constant(value):
    return lambda completions: [value] * len(completions)


def mixed(split):
    return Mixture({"x": rlkit.Tasks(list("abc"), constant(1)), "y": rlkit.Tasks(["d"], constant(0))}, [1, 9])


def no_split():
    return mixed("train")


def rows(split, seed):
    return [{"prompt": "a"}]


instance = mixed("train")
"""


@pytest.fixture
def run(model_folder, tmp_path):
    """Runs a command, and gives a reader of its files."""
    (tmp_path / "envs.py").write_text(ENVS)

    def run(command, env, flags=""):
        words = ["--model", model_folder, "--env", f"{tmp_path}/envs.py:{env}", "--output_dir", tmp_path / "run"]
        words += ["--max_completion_length", 3, "--dtype", "float32", "--device", "cpu"]
        words += ["--max_steps", 1, "--prompts_per_step", 2, "--num_generations", 2] * (command == "grpo")
        main([command, *map(str, words), *flags.split()])
        return lambda name: [json.loads(line) for line in (tmp_path / "run" / name).read_text().splitlines()]

    return run


@pytest.mark.parametrize("command", ["eval", "grpo"])
@pytest.mark.parametrize(("flags", "prompts"), [("", "adbc"), ("--eval_prompts 2", "ad")])
def test_a_mixture_is_evaluated_on_each_task_once(run, command, flags, prompts):
    read = run(command, "mixed", flags)
    assert "".join(episode["prompt"] for episode in read("eval/step-0.jsonl")) == prompts
    metrics = read("eval.jsonl")[0]
    assert (metrics["prompts"], metrics["tasks/x/reward"], metrics["tasks/y/reward"]) == (len(prompts), 1, 0)


@pytest.mark.parametrize(("command", "flags", "count"), [("eval", "", 200), ("grpo", "--eval_prompts 5", 5)])
def test_an_env_without_data_is_evaluated_on_seeds_of_its_own(run, command, flags, count):
    read = run(command, "Seeded", flags)
    held_out = {episode["prompt"] for episode in read("eval/step-0.jsonl")}
    assert len(held_out) == count
    assert command == "eval" or held_out.isdisjoint(episode["prompt"] for episode in read("rollouts.jsonl"))


def test_an_env_without_data_is_not_evaluated_unasked(run, tmp_path):
    run("grpo", "Seeded")
    assert not (tmp_path / "run" / "eval.jsonl").exists()


@pytest.mark.parametrize("env", ["no_split", "rows", "instance"])
def test_what_is_no_env_is_explained(run, env, capsys):
    with pytest.raises(SystemExit, match="2"):
        run("grpo", env)
    assert "split" in capsys.readouterr().err.partition("rlkit: ")[2].replace("no_split", "")
