"""Flags that change a ready-made ``--env``."""

import pytest

from rlkit.cli.config import TaskConfig
from rlkit.errors import InputError

OWN = """
from rlkit.envs import Mixture, Tasks

def renamed(split):
    return Tasks([{"prompt": "q", "gold": 1, "Level": 2}], columns={"gold": "answer"})

def mixed(split):
    return Mixture({"a": renamed(split)})

def wants_all(prompt, answer, level):
    return [0]
"""


@pytest.fixture(autouse=True)
def _own_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN)


def test_a_reward_gets_the_columns_that_it_would_get_from_data():
    for tasks in TaskConfig(env="own.py:renamed", reward=["own.py:wants_all"]).build_tasks():
        assert tasks.draw().row == {"prompt": "q", "answer": 1, "level": 2}


def test_the_time_out_reaches_the_envs_own_reward():
    built = TaskConfig(env_options={"size": 5}, env="arithmetic", reward_timeout=7).build_tasks()
    assert [tasks.draw().rubric.timeout for tasks in built] == [7, 7]


@pytest.mark.parametrize(
    ("env", "flag", "value"),
    [
        ("own.py:renamed", "reward_timeout", 7),
        ("own.py:mixed", "reward_timeout", 7),
        ("own.py:mixed", "reward", ["exact_match"]),
        ("own.py:mixed", "tools", ["calculator"]),
        ("own.py:mixed", "system_prompt", ""),
    ],
)
def test_a_flag_that_would_be_ignored_is_refused(env, flag, value):
    with pytest.raises(InputError, match=f"--{flag} applies only"):
        TaskConfig(env=env, **{flag: value}).build_tasks()
