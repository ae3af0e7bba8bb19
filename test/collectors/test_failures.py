"""What is scored, and what stops a run, when envs and rewards fail or say nothing."""

import asyncio
import contextlib
import itertools
import math
import sys

import pytest
from scripted import ScriptedEngine
from tiny import tiny_policy

from rlkit import (
    AsyncCollector,
    Collector,
    ConversationCollector,
    Conversations,
    Evaluator,
    GroupAdvantage,
    InputError,
    RayCollector,
    RunError,
    Step,
    Tasks,
    ToolEnv,
)
from rlkit.data import column
from rlkit.envs import TOOLS, Mixture, check_env


@pytest.fixture(scope="module")
def engine():
    return ScriptedEngine(tiny_policy(), lambda _: "ok")


def collect(engine, tasks, **settings):
    return next(Collector(tasks, engine, 1, num_generations=2, **settings))


def one(completions):
    return [1.0] * len(completions)


def broken(completions):
    raise OSError("no judge")


class Won:
    def reset(self, task):
        return "go"

    def step(self, message):
        return Step(reward=1.0, done=True)


@pytest.mark.parametrize("name", ["messages", "stop_reason", "self", "columns"])
def test_a_column_reaches_a_reward_whatever_its_name(engine, name):
    def reward(completions, **kwargs):
        assert kwargs.keys() & {"messages", "stop_reason"} <= {name}
        return kwargs[name]

    assert column(collect(engine, Tasks([{"prompt": "a", name: 7}], reward)), "reward") == [7, 7]


def test_a_reward_that_fails_on_the_first_prompt_alone_does_not_stop_the_run(engine):
    def picky(prompts):
        return [1 / len(prompt[1:]) for prompt in prompts]

    collector = Collector(Tasks(["a", "bb"], picky, shuffle=False), engine, 1, num_generations=2)
    assert column(next(collector), "prompt") == ["bb", "bb"]
    assert collector.metrics["rewards/picky/failures"] == 1


@pytest.mark.parametrize("weight", [1e-9, 1, 5])
def test_a_reward_that_only_ever_fails_is_in_no_batch_and_stops_the_run_at_its_fifth_call(engine, weight):
    tasks = Mixture({"bad": Tasks(["a"], broken), "good": Tasks(["b"], one)}, [1, weight])
    with pytest.raises(RunError, match="no judge"):
        for batch in itertools.islice(Collector(tasks, engine, 1, num_generations=1), 100):
            assert column(batch, "task") == ["good"]
    assert tasks.sources["bad"].draws == 5


def test_a_rare_source_whose_first_call_fails_does_not_stop_the_run(engine):
    calls = itertools.count()

    def flaky(completions):
        return one(completions) if next(calls) else broken(completions)

    tasks = Mixture({"rare": Tasks(["a"], flaky), "common": Tasks(["b"], one)}, [1, 30])
    batches = itertools.islice(Collector(tasks, engine, 1, num_generations=1), 200)
    assert any(column(batch, "task") == ["rare"] for batch in batches)


def test_an_evaluation_whose_only_call_fails_stops(engine):
    with pytest.raises(RunError, match="no judge"):
        Evaluator(Tasks(["a"], broken), engine)()


@pytest.mark.parametrize("limit", [{"max_turns": 2}, {"max_completion_length": 4}])
def test_an_episode_that_never_reaches_the_envs_verdict_scores_zero(engine, limit):
    numbers = itertools.count()

    class Sparse(Won):
        def step(self, message):
            return super().step(message) if next(numbers) == 0 else Step("again")

    assert sorted(column(collect(engine, Tasks([{}], env=Sparse), **limit), "reward")) == [0, 1]


def test_an_env_that_ends_without_a_reward_has_not_scored(engine):
    class Silent(Won):
        def step(self, message):
            return Step(done=True)

    assert all(map(math.isnan, column(collect(engine, Tasks([{}], env=Silent)), "reward")))


def test_the_envs_reward_stands_where_no_other_applies(engine):
    batch = collect(engine, Tasks([{}], lambda completions: [None, None], env=Won))
    assert column(batch, "reward") == batch["tokens", "reward"].sum(1).tolist() == [1, 1]


@pytest.mark.parametrize("where", ["plain", "async", "task"])
def test_an_env_that_calls_exit_ends_only_its_episode(engine, where):
    numbers = itertools.count()

    def step(self, message):
        return sys.exit(0) if next(numbers) == 0 else Won.step(self, message)

    async def awaited(self, message):
        return step(self, message)

    async def in_a_task(self, message):
        return await asyncio.create_task(awaited(self, message))

    env = type("Exits", (Won,), {"step": {"plain": step, "async": awaited, "task": in_a_task}[where]})
    batch = collect(engine, Tasks([{}], env=env), env_timeout=5)
    assert sorted(column(batch, "stop_reason")) == ["error", "stop"]


@pytest.mark.slow
def test_an_endless_stream_is_refused_for_evaluation(engine):
    with pytest.raises(InputError, match="--eval_prompts"):
        Evaluator(Tasks(lambda: itertools.repeat("a"), one), engine)


def test_a_message_outside_a_list_is_explained(engine):
    class Bare(Won):
        def step(self, message):
            return Step({"role": "user", "content": "again"})

    with pytest.raises(InputError, match="in a list"):
        collect(engine, Tasks([{}], env=Bare))


@pytest.mark.parametrize("kind", [Collector, AsyncCollector, Evaluator])
def test_bare_data_and_a_bare_policy_are_told_their_wrappers(kind, engine):
    with pytest.raises(InputError, match=r"rlkit\.Tasks"):
        kind([{"prompt": "go"}], engine)
    with pytest.raises(InputError, match=r"rlkit\.LocalEngine.*got Policy"):
        kind(Tasks(["go"], one), engine.policy)


def test_the_other_collectors_name_what_they_take(engine):
    rows = [{"prompt": "go", "completion": "ok"}]
    with pytest.raises(InputError, match="the Policy"):
        RayCollector(Tasks(["go"], one), engine)
    with pytest.raises(InputError, match=r"rlkit\.Conversations"):
        ConversationCollector(rows, engine.policy.tokenizer)
    with pytest.raises(InputError, match=r"policy\.tokenizer"):
        ConversationCollector(Conversations(rows), engine.policy)


def test_a_rewards_traceback_holds_its_own_error_alone(engine):
    with pytest.raises(RunError) as raised:
        collect(engine, Tasks(["go"], broken))
    assert str(raised.value).count("Traceback") == 1


def test_an_env_that_forgets_to_await_is_told_so(engine):
    class Wrapper(ToolEnv):
        def step(self, message):
            with contextlib.closing(super().step(message)) as step:
                return Step(reward=1, done=step.done)

    tasks = Tasks(["go"], env=lambda: Wrapper([TOOLS["calculator"]]))
    with pytest.raises(RunError, match=r"ToolEnv\.step is async"):
        collect(engine, tasks)
    assert "ToolEnv.step is async" in check_env(tasks)[0]


def test_a_judge_that_scores_one_in_eight_has_a_missing_rate_and_a_warning(engine, caplog):
    def judge(completions):
        return [0.5] + [None] * 7

    tasks = Tasks(["a", "b"], [judge, one])
    collector = Collector(tasks, engine, 2, num_generations=8)
    for _ in range(2):
        next(collector)
        assert (collector.metrics["rewards/judge/missing"], collector.metrics["rewards/one/missing"]) == (7 / 8, 0)
    assert caplog.text.count("rewards/judge gave no score to 14 of 16") == 1
    assert Evaluator(tasks, engine, num_generations=8)()[0]["rewards/judge/missing"] == 7 / 8


def test_a_gap_beside_the_envs_reward_is_filled_as_beside_any_other(engine):
    def partial(completions):
        return [4, None]

    batch = collect(engine, Tasks([{}], partial, env=Won))
    assert column(batch, "reward") == batch["tokens", "reward"].sum(1).tolist() == [5, 5]
    assert column(collect(engine, Tasks(["a"], [partial, one])), "reward") == [5, 5]


@pytest.mark.parametrize("survivor", [0, 1])
def test_a_group_that_failures_leave_with_one_episode_has_no_advantage(engine, survivor):
    numbers = itertools.count()

    class Flaky(Won):
        def reset(self, task):
            assert next(numbers) % 2 == survivor
            return "go"

    for batch in itertools.islice(Collector(Tasks([{}], env=Flaky), engine, 1, num_generations=2), 3):
        assert len(batch) == 1 and not GroupAdvantage()(batch)["tokens", "advantage"].any()


@pytest.mark.parametrize("where", ["step", "reset"])
def test_a_huge_message_is_never_tokenised_whole(engine, monkeypatch, where):
    kind, sizes, huge = type(engine.policy.tokenizer), [], "lorem ipsum " * 350_000
    encode = kind._encode_plus
    monkeypatch.setattr(kind, "_encode_plus", lambda x, text, **kw: sizes.append(len(text)) or encode(x, text, **kw))
    monkeypatch.setattr(engine, "context_length", 2048)

    class Floods:
        def reset(self, task):
            return huge if where == "reset" and task.id == 0 else "go"

        def step(self, message):
            return Step([{"role": "user", "content": huge}], reward=1.0)

    batch = collect(engine, Tasks([{}], env=Floods))
    assert (column(batch, "stop_reason"), column(batch, "group")[0]) == (["length"] * 2, where == "reset")
    assert 0 < max(sizes) < 20_000


def test_a_rows_tools_are_shown_unless_the_env_lacks_one(engine):
    row = {"prompt": "go", "tools": ToolEnv([TOOLS["calculator"]]).tools}
    assert "calculator" in engine.policy.tokenizer.decode(collect(engine, Tasks([row], one))["tokens", "id"][0])
    with pytest.raises(InputError, match="calculator, which the env lacks"):
        collect(engine, Tasks([row], one, env=ToolEnv([one])))
