import asyncio
import contextlib
import functools
import math
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rlkit.errors import InputError
from rlkit.rewards import Rubric, threadsafe

nan = math.nan


def score(functions, completions=("a", "b", "c"), weights=None, timeout=30, **arguments):
    return Rubric(functions, weights, timeout).submit(completions=list(completions), **arguments).result(30)


def returning(values):
    return lambda completions: values


def same(values, expected):
    return values == pytest.approx(expected, nan_ok=True)


def as_async(function):
    async def reward(completions):
        return function(completions)

    return reward


def test_rewards_of_every_kind_add_up_by_weight():
    functions = [returning([1, 0, 0]), threadsafe(returning([0, 1, 0])), as_async(returning([0, 0, True]))]
    scores = score(functions, weights=[1, 2, -3])
    assert scores.total == [1, 2, -3] and len(scores.parts) == 3


@pytest.mark.parametrize("gap", [None, nan])
def test_a_missing_score_is_never_a_zero(gap):
    assert same(score([returning([1, gap, 0])]).total, [1, nan, 0])
    assert score([returning([1, gap, 0]), returning([2, 2, 2])]).total == [3, 2.5, 2]


@pytest.mark.parametrize("kind", [lambda f: f, threadsafe, as_async])
@pytest.mark.parametrize("error", [KeyError("k"), TimeoutError("its own")])
def test_a_failed_call_leaves_the_group_unscored_and_keeps_its_error(kind, error):
    def reward(completions):
        raise error

    scores = score([kind(reward), returning([1, 1, 1])])
    assert same(scores.total, [nan] * 3) and repr(scores.errors["reward"]) == repr(error)


@pytest.mark.parametrize("kind", [lambda f: f, threadsafe, as_async])
@pytest.mark.parametrize("reward", [lambda completions: sys.exit(0), lambda completions: next(iter(()))])
def test_a_reward_that_exits_or_runs_out_fails_its_call_at_once(kind, reward):
    (error,) = score([kind(functools.partial(reward))], timeout=5).errors.values()
    assert isinstance(error, RuntimeError | StopIteration)


def test_a_signal_that_stops_the_run_is_not_a_failed_call():
    with pytest.raises(SystemExit, match="143"):
        score([lambda completions: sys.exit(128 + signal.SIGTERM)])


def test_no_reward_takes_the_name_of_another_or_of_the_envs_own():
    def env(completions):
        return [1, 1, 1]

    assert list(score([env, returning([0] * 3), returning([0] * 3)]).parts) == ["env_0", "<lambda>", "<lambda>_2"]


def test_plain_calls_start_no_thread_each(monkeypatch):
    score([returning([1, 2, 3])])
    monkeypatch.setattr(threading, "Thread", None)
    assert score([returning([1, 2, 3])]).total == [1, 2, 3]


def sleeps(completions):
    time.sleep(3)


async def awaits(completions):
    await asyncio.sleep(3)


def swallows_everything(completions):
    with contextlib.suppress(BaseException):
        time.sleep(3)
    return [0, 0, 0]


def cancels_the_alarm(completions):
    signal.alarm(0)
    time.sleep(3)


@pytest.mark.parametrize(
    "reward", [sleeps, awaits, swallows_everything, cancels_the_alarm, threadsafe(functools.partial(sleeps))]
)
def test_an_overdue_call_fails(reward):
    scores = score([reward], timeout=0.05)
    assert same(scores.total, [nan] * 3) and "--reward_timeout" in str(*scores.errors.values())


def test_a_reward_that_runs_a_rubric_keeps_its_own_time_limit():
    def outer(completions):
        score([returning([1, 2, 3])])
        cancels_the_alarm(completions)

    assert isinstance(score([outer], timeout=0.2).errors["outer"], TimeoutError)


def test_off_the_main_thread_a_hung_reward_does_not_block_later_calls():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(score, [sleeps], timeout=0.05).result().errors
        assert pool.submit(score, [returning([1, 2, 3])], timeout=2).result().total == [1, 2, 3]


def test_a_reward_may_use_signals_and_the_callers_handler_comes_back():
    def reward(completions):
        rang = threading.Event()
        signal.signal(signal.SIGALRM, lambda *_: rang.set())
        signal.raise_signal(signal.SIGALRM)
        signal.alarm(100)
        return [rang.is_set()] * 3

    before = signal.signal(signal.SIGALRM, print)
    assert score([reward]).total == [1, 1, 1]
    assert signal.signal(signal.SIGALRM, before) is print and signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_a_threadsafe_reward_runs_beside_the_caller_also_through_partial():
    go = threading.Event()

    @threadsafe
    def reward(completions, value):
        return [value * go.wait(2)]

    future = Rubric([functools.partial(reward, value=5)]).submit(completions=["a"])
    go.set()
    assert future.result(30).total == [5]


def test_a_reward_gets_copies_of_what_it_names_and_can_log():
    def reward(completions, answer, log_metric, log_extra, **kwargs):
        log_metric("seen", len(answer))
        log_extra("keys", [sorted(kwargs)] * 3)
        answer.clear()
        return [0, 0, 0]

    answer = [1, 2, 3]
    scores = score([reward], answer=answer, prompts=["p"] * 3, stop_reason=["stop"] * 3)
    assert (answer, scores.metrics, scores.extra) == ([1, 2, 3], {"seen": [3]}, {"keys": [["prompts"]] * 3})
    assert "1 values for 3" in str(*score([lambda log_extra: log_extra("x", [1])]).errors.values())


@pytest.mark.parametrize("result", [None, 1.0, "101", [1, 2], [[1], [2], [3]], [1, -math.inf, 0], [math.inf] * 3])
def test_a_result_of_the_wrong_shape_or_an_infinity_is_an_error(result):
    with pytest.raises(InputError, match="The reward <lambda>"):
        score([returning(result)])


def test_check_names_what_the_data_lacks():
    rubric = Rubric([lambda completions, messages, answer, scale=1, **kwargs: 1 / 0])
    rubric.check(["answer"])
    with pytest.raises(InputError, match=r'needs "answer".*gold'):
        rubric.check(["gold"])
    with pytest.raises(InputError, match="by keyword"):
        Rubric([lambda completions, /: 0]).check([])


@pytest.mark.parametrize("options", [{"weights": [1, 2]}, {"weights": [nan]}, {"timeout": 0}])
def test_bad_settings_are_refused(options):
    with pytest.raises(InputError):
        Rubric([sleeps], **options)


@pytest.mark.slow
def test_trls_own_rewards_run_unchanged():
    trl = pytest.importorskip("trl.rewards")
    texts = [r"<think>a</think>\boxed{\frac{1}{2}}", r"\boxed{3}"]
    functions = [trl.accuracy_reward, trl.think_format_reward, trl.get_soft_overlong_punishment(4, 2)]
    Rubric(functions).check(["solution"])
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    scores = score(functions, completions, solution=[r"$\frac{1}{2}$"] * 2, completion_ids=[[1], [1, 2, 3]])
    assert list(scores.parts.values()) == [[1, 0], [1, 0], [0, -0.5]] and scores.extra
