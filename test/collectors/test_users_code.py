"""Rewards, envs and tools as people write them: with signals, child processes, databases and endless loops."""

import asyncio
import functools
import itertools
import json
import math
import re
import signal
import sqlite3
import threading
import time

import pytest
from scripted import ScriptedEngine
from tiny import tiny_policy

from rlkit import (
    AsyncCollector,
    Collector,
    Evaluator,
    GroupAdvantage,
    GRPOLoss,
    InputError,
    Learner,
    Step,
    Tasks,
    ToolEnv,
    background,
)
from rlkit.data import column
from rlkit.envs import Tool, check_env
from rlkit.rewards import Rubric

CALL = f"<tool_call>{json.dumps({'name': 'tool', 'arguments': {}})}</tool_call>"
TOOL_CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "tool", "arguments": {}}}]}
modes = pytest.mark.parametrize("mode", ["step", "async", "evaluation"])


@pytest.fixture(scope="module")
def policy():
    return tiny_policy()


@pytest.fixture
def play(policy):
    """One group. The model calls the tool once, if there is one."""

    def play(tasks, mode="step", size=2, **settings):
        engine = ScriptedEngine(policy, lambda text: CALL if "tool" in text and "<tool_response>" not in text else "ok")
        settings |= {"num_generations": size}
        if mode == "evaluation":
            return Evaluator(tasks, engine, **settings)()[1]
        kind = Collector if mode == "step" else functools.partial(AsyncCollector, max_staleness=0)
        with kind(tasks, engine, 1, **settings) as collector:
            return next(collector)

    return play


def results(batch):
    return [turn["content"] for turns in column(batch, "turns") for turn in turns if turn["role"] == "tool"]


def one(completions):
    return [1.0] * len(completions)


def rings():
    """Whether an alarm can be set, and ends a sleep."""

    def ring(*_):
        raise TimeoutError

    try:
        before = signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        time.sleep(10)
    except TimeoutError:
        signal.signal(signal.SIGALRM, before)
        return True
    except ValueError:
        return False


def power():
    nine = 9
    return nine**nine**nine


def backtrack():
    return re.match(r"(a+)+$", "a" * 64 + "b")


def power_after_an_alarm():
    signal.alarm(0)
    return power()


class Won:
    def reset(self, task):
        return "go"

    def step(self, message):
        return Step(reward=1.0, done=True)


@modes
@pytest.mark.parametrize("is_async", [False, True])
def test_a_reward_that_uses_signals_scores_the_same_in_every_mode(play, mode, is_async):
    def plain(completions):
        return [float(rings())] * len(completions)

    async def awaited(completions):
        return plain(completions)

    assert column(play(Tasks(["go"], awaited if is_async else plain), mode), "reward") == [1, 1]


def test_in_async_mode_a_reward_is_not_charged_for_its_queue_and_never_runs_beside_itself(policy):
    inside, most = [], []

    def slow(completions):
        inside.append(1)
        time.sleep(0.1)
        most.append(len(inside))
        inside.pop()
        return one(completions)

    tasks = Tasks(["a", "b"], Rubric([slow], timeout=0.6))
    with AsyncCollector(
        tasks, ScriptedEngine(policy, lambda _: "ok"), 3, max_staleness=2, num_generations=1
    ) as collector:
        rewards = column(next(collector), "reward")
        time.sleep(0.7)
        rewards += column(Evaluator(tasks, collector.engine)()[1], "reward") + column(next(collector), "reward")
    assert rewards == [1] * 8 and max(most) == 1


def test_queued_calls_run_between_a_learners_passes():
    policy, calls, gate = tiny_policy(), [], threading.Event()

    class Later(Won):
        def reset(self, task):
            self.id = task.id
            return "go"

        async def step(self, message):
            while self.id and not gate.is_set():
                await asyncio.sleep(0.001)
            return Step(done=True)

    def reward(completions):
        calls.append(1)
        return [0, 1]

    learner = Learner(GRPOLoss(policy), 1e-9)
    engine = ScriptedEngine(policy, lambda _: "ok")
    with AsyncCollector(Tasks([{}], reward, env=Later), engine, 1, num_generations=2) as collector:
        batch, deadline = GroupAdvantage()(next(collector)), time.monotonic() + 20
        gate.set()
        while len(calls) < 2:
            assert time.monotonic() < deadline
            learner.step(batch.clone())


@modes
def test_a_tool_may_use_an_alarm_however_long_it_waits(play, mode):
    def tool():
        return rings()

    assert results(play(Tasks(["go"], one, env=ToolEnv([tool])), mode, size=4)) == ["true"] * 4


@modes
@pytest.mark.parametrize("reset", ["plain", "waits", "async", "awaits"])
def test_a_connection_opened_in_reset_serves_the_tools_the_step_and_close(play, mode, reset):
    closed = []

    class Database:
        def open(self, task):
            self.db = sqlite3.connect(":memory:")
            self.inner = ToolEnv([self.tool])
            self.tools = self.inner.tools
            return "go"

        def waits(self, task):
            time.sleep(0.05)
            return self.open(task)

        async def at_once(self, task):
            return self.open(task)

        async def awaits(self, task):
            await asyncio.sleep(0)
            return self.open(task)

        def tool(self):
            time.sleep(0.03)
            return self.db.execute("select 7").fetchone()[0]

        async def step(self, message):
            step = await self.inner.step(message)
            return Step(step.messages, self.db.execute("select 1").fetchone()[0], step.done)

        def close(self):
            closed.append(self.db.close())

    Database.reset = getattr(Database, {"plain": "open", "async": "at_once"}.get(reset, reset))
    batch = play(Tasks([{}], env=Database), mode, size=3)
    assert (results(batch), column(batch, "reward")) == (["7"] * 3, [2] * 3)
    assert check_env(Database, [TOOL_CALL, "ok"], max_turns=2) == [] and closed


@pytest.mark.parametrize("mode", ["step", "async"])
@pytest.mark.parametrize("caller", ["notebook", "thread"])
def test_a_caller_with_an_event_loop_or_on_another_thread_gets_the_same(play, mode, caller):
    class Database(ToolEnv):
        def __init__(self):
            super().__init__([self.tool])
            self.db = sqlite3.connect(":memory:")

        def tool(self):
            return asyncio.run(asyncio.sleep(0, self.db.execute("select 7").fetchone()[0]))

    async def cell():
        return play(tasks, mode)

    tasks = Tasks(["go"], one, env=Database)
    batch = asyncio.run(cell()) if caller == "notebook" else background.submit(play, tasks, mode).result(60)
    assert (results(batch), column(batch, "reward")) == (["7", "7"], [1, 1])


def test_an_async_step_that_is_tied_to_the_main_thread_can_use_tasks_and_time_outs(play):
    class Database:
        def reset(self, task):
            self.db = sqlite3.connect(":memory:")
            return "go"

        async def step(self, message):
            values = await asyncio.gather(asyncio.sleep(0.01, 2), asyncio.to_thread(int, "3"))
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.01):
                    await asyncio.sleep(60)
            return Step(reward=self.db.execute("select ? * ?", values).fetchone()[0], done=True)

    assert column(play(Tasks([{}], env=Database), size=4), "reward") == [6] * 4


def test_an_async_method_with_no_await_still_has_the_shared_loop(play):
    class Early(Won):
        async def reset(self, task):
            self.verdict = asyncio.create_task(asyncio.sleep(0.01, 3))
            return "go"

        async def step(self, message):
            return Step(reward=await self.verdict, done=True)

    assert column(play(Tasks([{}], env=Early), env_timeout=10), "reward") == [3, 3]


def test_check_env_runs_tools_as_a_run_does():
    seen = []

    def tool():
        seen.append(rings())

    assert check_env(Tasks(["go"], one, env=ToolEnv([tool])), [TOOL_CALL, "ok"], max_turns=2) == []
    assert seen and all(seen)


def test_the_first_error_of_a_tool_is_logged_with_its_traceback(play, caplog):
    class Odd(Exception):
        pass

    def tool():
        raise Odd("no such table")

    play(Tasks(["go"], one, env=ToolEnv([tool])))
    assert caplog.text.count("Traceback") == 1 and "no such table" in caplog.text


@pytest.mark.parametrize("mode", ["step", "async"])
@pytest.mark.parametrize("hog", [power, backtrack, power_after_an_alarm])
@pytest.mark.parametrize("where", ["tool", "env", "async env", "reward"])
def test_code_that_holds_the_gil_is_interrupted_and_the_run_goes_on(play, mode, hog, where):
    numbers = itertools.count()

    def tool():
        return hog() if next(numbers) == 0 else 7

    class Env(Won):
        def step(self, message):
            return Step(reward=tool(), done=True)

    class AsyncEnv(Won):
        async def step(self, message):
            return Env.step(self, message)

    if where == "tool":
        batch = play(Tasks(["go"], one, env=ToolEnv([tool], timeout=0.2)), mode)
        assert sorted(results(batch)) == ["7", "Error: tool gave no result within 0.2 s."]
    elif where == "reward":
        batch = play(Tasks(["go"], Rubric([lambda completions: [tool()] * 2], timeout=0.2)), mode)
        assert (column(batch, "group"), column(batch, "reward")) == ([1, 1], [7, 7])
    else:
        batch = play(Tasks([{}], env=Env if where == "env" else AsyncEnv), mode, env_timeout=0.2)
        assert sorted(column(batch, "stop_reason")) == ["stop", "timeout"]


@pytest.mark.parametrize("mode", ["step", "async"])
@pytest.mark.parametrize("where", ["tool", "env"])
def test_plain_code_that_waits_overlaps_once_it_has_been_seen_to(play, mode, where):
    barrier, on_threads = threading.Barrier(3), []

    def tool():
        if threading.current_thread() is threading.main_thread():
            time.sleep(0.1)
        else:
            on_threads.append(barrier.wait(20) if waiting else None)

    class Env(Won):
        def step(self, message):
            tool()
            return super().step(message)

    waiting, tasks = False, Tasks(["go"], one, env=ToolEnv([tool]) if where == "tool" else Env)
    play(tasks, mode, size=3)
    waiting = True
    play(tasks, mode, size=3)
    assert sorted(on_threads[-3:]) == [0, 1, 2]


def test_a_method_that_waits_only_now_and_then_soon_stops_holding_up_the_main_thread():
    on_main = []

    def step(turn):
        if turn % 30 == 29:
            on_main.append(threading.current_thread() is threading.main_thread())
            time.sleep(0.1)

    for turn in range(150):
        worker = background.Worker()
        background.wait([worker.submit(step, turn)], 20)
        worker.close()
    assert on_main[-1:] == [False] and len(on_main) == 5


def test_a_waiting_tool_that_fails_on_a_thread_goes_back_to_the_main_one(play):
    def tool():
        time.sleep(0.05)
        if threading.current_thread() is not threading.main_thread():
            asyncio.get_event_loop()
        return 7

    tasks = Tasks(["go"], one, env=ToolEnv([tool]))
    play(tasks), play(tasks)
    assert results(play(tasks)) == ["7", "7"]


def value_of(text):
    return eval(text)


@pytest.mark.parametrize("mode", ["step", "async"])
@pytest.mark.parametrize("where", ["tool", "async tool", "async env"])
def test_code_that_waits_and_evaluates_text_is_interrupted_too(play, mode, where):
    texts = itertools.chain(["7", "9**9**9"], itertools.repeat("7"))

    def next_text():  # Anywhere else, the power would freeze the test.
        return next(texts) if threading.current_thread() is threading.main_thread() else "0"

    def plain():
        time.sleep(0.05)
        return value_of(next_text())

    async def awaits():
        await asyncio.sleep(0)
        return value_of(next_text())

    class Env(Won):
        async def step(self, message):
            await asyncio.sleep(0)
            return Step(reward=self.value(), done=True)

        def value(self):
            return eval(next_text())

    if where == "async env":
        batch = play(Tasks([{}], env=Env), mode, size=3, env_timeout=0.5)
        assert sorted(column(batch, "stop_reason")) == ["stop", "stop", "timeout"]
        return
    env = ToolEnv([Tool("tool", "", {}, plain if where == "tool" else awaits)], timeout=0.5)
    batch = play(Tasks(["go"], one, env=env), mode, size=3)
    assert sorted(results(batch)) == ["7", "7", "Error: tool gave no result within 0.5 s."]


def test_such_a_tool_also_answers_outside_a_collector():
    async def tool():
        return value_of(await asyncio.sleep(0, "7"))

    step = asyncio.run(asyncio.wait_for(ToolEnv([tool]).step(TOOL_CALL), 20))
    assert step.messages[0]["content"] == "7"


@pytest.mark.parametrize("code", [0, 255, "bye"])
def test_a_tool_that_exits_does_not_end_the_run(play, code):
    def tool():
        raise SystemExit(code)

    assert all("SystemExit" in text for text in results(play(Tasks(["go"], one, env=ToolEnv([tool])))))


@pytest.mark.parametrize("awaits", [False, True])
def test_a_blocking_call_in_an_async_reward_is_timed_out_and_later_calls_work(awaits):
    release = threading.Event()

    async def blocks(completions):
        release.wait(60)

    async def awaits_and_blocks(completions):
        await asyncio.sleep(0)
        release.wait(60)

    async def works(completions):
        return await asyncio.sleep(0, [1])

    scores = Rubric([awaits_and_blocks if awaits else blocks], timeout=0.1).submit(completions=["a"]).result(20)
    assert "--reward_timeout" in str(*scores.errors.values())
    assert Rubric([works], timeout=0.5).submit(completions=["a"]).result(20).total == [1]
    release.set()


@modes
@pytest.mark.parametrize(
    ("limit", "reason"), [({"max_turns": 3}, "max_turns"), ({"max_completion_length": 9}, "length")]
)
def test_an_env_that_keeps_its_score_pays_it_at_a_limit(play, mode, limit, reason):
    class Keeps(Won):
        score = 0

        def step(self, message):
            self.score += 1
            return Step("more")

        def on_episode_end(self, stop_reason):
            return self.score * (stop_reason == reason)

    batch = play(Tasks([{}], env=Keeps), mode, **limit)
    assert column(batch, "reward") == batch["tokens", "reward"].sum(1).tolist() == [3, 3]
    assert check_env(Tasks([{}], env=Keeps)) == []


def test_an_infinite_reward_from_an_env_is_an_error(play):
    class Infinite(Won):
        def step(self, message):
            return Step(reward=-math.inf, done=True)

    with pytest.raises(InputError, match=r"Infinite\.step must be a finite"):
        play(Tasks([{}], env=Infinite))


def test_a_signal_to_stop_ends_the_calls_that_run_between_passes():
    def queue():
        background.leave_calls_to_main()
        return [background.call_reward(reward, 20) for reward in (stopped, power)]

    def stopped():
        signal.raise_signal(signal.SIGTERM)
        power()

    noted, calls = [], background.submit(queue).result(20)
    before = signal.signal(signal.SIGTERM, lambda *_: noted.append(1))
    background.run_queued()
    signal.signal(signal.SIGTERM, before)
    assert noted and "Interrupted" in str(calls[0].exception(0)) and calls[1].cancel()
    background.wait([], 0)


def test_a_thread_that_spins_past_its_limit_is_stopped():
    ended = threading.Event()

    @background.threadsafe
    def spins(completions):
        try:
            while True:
                pass
        finally:
            ended.set()

    assert Rubric([spins], timeout=0.1).submit(completions=["a"]).result(20).errors and ended.wait(20)
