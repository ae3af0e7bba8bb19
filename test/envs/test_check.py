import random
import subprocess
import sys
import threading
import time

import pytest

from rlkit.envs import Step, Tasks, check_env


class Counter:
    def reset(self, task):
        self.count = random.Random(task.seed).randrange(100)
        return "Go."

    async def step(self, message):
        self.count += 1
        return Step(str(self.count), reward=1, done=self.count % 3 == 0)


def changed(**members):
    return type("Changed", (Counter,), members)


def stepping(result):
    return changed(step=lambda self, message: result)


class Shared:
    seen = []

    def reset(self, task):
        self.seen.clear()
        return "Go."

    def step(self, message):
        self.seen.append(message)
        return Step(str(len(self.seen)))


def test_a_sound_env_has_no_faults_and_is_closed_and_the_tasks_stay_where_they_were():
    closed = []
    tasks = Tasks(["a", "b"], env=changed(close=lambda self: closed.append(self)))
    assert check_env(tasks, ["hello"]) == []
    assert len(set(closed)) == 4 and tasks.draw().id == 0


@pytest.mark.parametrize(
    "env, fault",
    [
        (Counter(), "not an instance"),
        (changed(__init__=lambda self, size: None), "Making the env with no arguments raised TypeError"),
        (changed(step=None), "no step method"),
        (changed(reset=lambda self, task: ("Go.", {})), "reset() must return text"),
        (changed(reset=lambda self, task: ({"role": "user", "content": "Go."},)), "reset() must return text"),
        (stepping(Step([{"role": "human", "content": "x"}])), 'role "human"'),
        (changed(tools=[print]), "JSON schemas"),
        (changed(lock=threading.Lock()), "another process"),
        (stepping(("seen", 0, False, False, {})), "GymEnv"),
        (stepping(Step("x", reward=1)), "No episode ended in 16 turns"),
        (stepping(Step()), "nothing to read"),
        (stepping(Step([{"content": "x"}])), "role and content"),
        (stepping(Step("x", reward=float("nan"))), "finite number"),
        (stepping(Step("x", metrics={"won": "yes"})), "Step.metrics"),
        (changed(step=lambda self, message: Step("x", int(message["content"]))), "test_check.py, line"),
        (changed(step=lambda self, message: Step(message.pop("role"))), "changed the model's message"),
        (changed(step=lambda self, message: Step(str(random.random()))), "task.seed"),
        (Shared, "disturb each other"),
        (Tasks(["a"], env=stepping(Step(done=True))), "no reward"),
        (Tasks(["a"]), "no env"),
    ],
)
def test_each_fault_is_named(env, fault):
    faults = check_env(env)
    assert faults and all(fault in found for found in faults)


def test_an_env_may_edit_its_task_as_it_may_in_a_run():
    def reset(self, task):
        self.count = task.row["starts"].pop()
        task.prompt.append({"role": "user", "content": "Go."})
        return task.prompt

    rows = [{"prompt": [{"role": "system", "content": "Count."}], "starts": [1]}]
    assert check_env(Tasks(rows, env=changed(reset=reset))) == []


def test_one_reply_that_ends_an_episode_is_enough():
    env = changed(step=lambda self, message: Step("x", done=message["content"] == "quit"))
    assert check_env(env, ["stay", "quit"], max_turns=1) == []


def test_a_hanging_env_is_reported():
    (fault,) = check_env(changed(step=lambda self, message: time.sleep(5)), ["x"], timeout=0.5)
    assert "step()" in fault and "more than 0.5 s" in fault


def test_importing_envs_loads_no_heavy_or_optional_package():
    loaded = subprocess.check_output([sys.executable, "-c", "import sys, rlkit.envs; print(*sys.modules)"], text=True)
    assert not {"torch", "transformers", "mcp", "gymnasium", "textarena", "reasoning_gym"} & set(loaded.split())
