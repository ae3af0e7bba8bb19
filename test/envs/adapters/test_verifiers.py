"""Against the real verifiers. ``.ci/envs`` makes its venv."""

import os
import pickle
from pathlib import Path

import pytest
from sdk_agents import adds, collect, qwen, trained_texts

from rlkit import InputError
from rlkit.cli.config import TaskConfig
from rlkit.envs import verifiers_tasks

PYTHON = os.environ.get("VERIFIERS_PYTHON")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="needs VERIFIERS_PYTHON")]
ONE_TASK = {"options": {"count": 1}, "eval_options": {"first": 50}}


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "foreign"))


def sums(split="train", **options):
    return verifiers_tasks(split, taskset="sums", python=PYTHON, **options)


def test_one_task_in_ten_is_held_out():
    config = TaskConfig(env="verifiers", env_options={"taskset": "sums", "python": PYTHON})
    train, test = ({task.prompt for task in tasks} for tasks in config.build_tasks())
    assert len(test) == 2 and sorted([*train, *test]) == sorted(f"What is {a} + 3?" for a in range(2, 22))


def test_a_tool_task_is_played_by_its_harness_and_scored_by_its_weighted_rewards():
    tasks = sums(options={"count": 1, "task": {"tools": {}}}, eval_options={"first": 50})
    tasks.agent = pickle.loads(pickle.dumps(tasks.agent))
    engine = qwen(lambda prompt: adds(prompt).replace('"add"', '"sums_add"'))
    batch = collect(tasks, engine, num_generations=2)
    assert batch["rewards", "right"].tolist() == [2, 2] and batch["reward"].tolist() == [2.5, 2.5]
    assert len(trained_texts(batch)) == 4


def test_a_simulated_user_is_a_role_that_is_not_trained():
    def reply(prompt):
        if not prompt.startswith("<|im_start|>system"):
            return "It is 5."
        return "###DONE###" if "It is 5." in prompt else "Add 2 and 3."

    batch = collect(sums(**ONE_TASK, config={"id": "user-sim"}), engine := qwen(reply, context=4096))
    assert len(engine.answered) == 3 and trained_texts(batch) == ["It is 5."]
    assert list(batch["role"]) == ["assistant"] and batch["reward"].tolist() == [2.25]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"config": {"agent": {"runtime": {"type": "prime"}}}}, "a cloud's"),
        ({"options": {"task": {"judges": [{"id": "reference"}]}}}, "verifiers' cloud"),
        ({"config": {"agent": {"harness": {"id": "bash"}}}}, "allow_code=True"),
        ({"options": {"cuont": 1}}, "cuont"),
    ],
)
def test_a_cloud_unsandboxed_commands_and_a_wrong_option_are_refused_before_any_episode(options, cause):
    with pytest.raises(InputError, match=cause):
        sums(**options)
