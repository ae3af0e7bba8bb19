import _thread
import copy
import json
import threading
import time
import traceback

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import plain_scores, tiny_policy

import rlkit
from rlkit import background
from rlkit.cli.config import CollectorConfig
from rlkit.collectors.backlog import Backlog
from rlkit.episodes import Group

SMALL = {"num_generations": 2, "max_completion_length": 6, "ignore_eos": True}
ROWS = [{"prompt": f"question {i}"} for i in range(50)]


def first_token(completion_ids):
    return [ids[0] / 100 for ids in completion_ids]


def make(policy=None, tasks=None, kind=rlkit.AsyncCollector, engine=rlkit.LocalEngine, **settings):
    tasks = tasks or rlkit.Tasks(ROWS, first_token)
    return kind(tasks, engine(policy or tiny_policy()), 2, **SMALL | settings)


def update(policy):
    with torch.no_grad():
        for weight in policy.parameters():
            weight += 0.02 * torch.randn_like(weight)
    policy.mark_updated()


def groups(batch):
    return batch["group"].unique().tolist()


def gated(held, turns=1):
    """Tasks whose episodes wait after the first turn, if their id is in ``held``, until the gate is set."""
    gate, waiting = threading.Event(), threading.Semaphore(0)

    @background.threadsafe
    class Env:
        def reset(self, task):
            self.id, self.turns = task.id, 0
            return task.prompt

        def step(self, message):
            self.turns += 1
            if self.id in held and self.turns == 1:
                waiting.release()
                assert gate.wait(20)
            return rlkit.Step("go on", reward=1.0, done=self.turns == turns)

    return rlkit.Tasks(ROWS, env=Env), gate, waiting


@given(st.integers(1, 4), st.integers(0, 4), st.randoms(use_true_random=False))
def test_any_order_of_finishing_keeps_the_bound_and_loses_no_group(per_step, bound, rng):
    backlog, started, running, taken = Backlog(per_step, bound), [], [], []
    for step in range(12):
        for count in [per_step] + [rng.randint(1, per_step) for _ in range(rng.randint(0, 2))]:
            for _ in range(backlog.room(count)):
                running.append(len(started))
                backlog.start(len(started), step)
                started.append(step)
            assert len(started) - len(taken) <= (bound + 1) * per_step
            while not (batch := backlog.take(count, step)):
                backlog.finish(Group(running.pop(rng.choice([-1, -1, rng.randrange(len(running))]))))
            assert len(batch) == count
            taken += [group.id for group in batch]
        assert {number for number, start in enumerate(started) if start + bound <= step} <= set(taken)
    assert len(set(taken)) == len(taken)


@pytest.mark.parametrize("bound", [0, 1, 3])
def test_staleness_is_bounded_and_logged_in_steps_not_updates(bound, device):
    policy, step_of, seen = tiny_policy().to(device), {}, []
    learner = rlkit.Learner(rlkit.GRPOLoss(policy), 1e-3, epochs=3)
    with make(policy, max_staleness=bound) as collector:
        for step in range(7):
            step_of[policy.version] = step
            batch = next(collector)
            rows = zip(batch["tokens", "policy_version"], batch["tokens", "sampled"], strict=True)
            ages = [step - step_of[int(versions[sampled].min())] for versions, sampled in rows]
            assert collector.metrics["staleness/max"] == max(ages)
            assert collector.metrics["staleness/mean"] == pytest.approx(sum(ages) / len(ages))
            seen += ages
            while collector.runner.open:
                background.wait([], 0.001)
            learner.step(rlkit.GroupAdvantage()(batch))
    assert policy.version == 21 and max(seen) == bound


def test_every_token_keeps_the_log_prob_that_it_was_drawn_with():
    policy, models, mixed = tiny_policy(), {}, 0
    tasks, gate, waiting = gated({0}, turns=2)
    with make(policy, tasks, max_staleness=2, max_turn_length=3, temperature=0.7) as collector:
        for step in range(5):
            models[policy.version] = copy.deepcopy(policy.model)
            if step == 2:
                gate.set()
            batch = next(collector)
            tokens = batch["tokens"]
            for version, model in models.items():
                drawn = tokens["sampled"] & (tokens["policy_version"] == version)
                expected = plain_scores(model, batch)[0][drawn]
                torch.testing.assert_close(tokens["engine_log_prob"][drawn], expected, atol=1e-4, rtol=0)
            rows = zip(tokens["policy_version"], tokens["sampled"], strict=True)
            mixed += sum(len(versions[sampled].unique()) > 1 for versions, sampled in rows)
            rows = zip(tokens["policy_version"], tokens["sampled"], strict=True)
            ages = [step - list(models).index(int(versions[sampled].min())) for versions, sampled in rows]
            assert collector.metrics["staleness/mean"] == pytest.approx(sum(ages) / len(ages))
            # A turn that is running at a sync keeps its cache, and so matches neither version alone.
            while collector.runner.open > (step < 2):
                time.sleep(0.001)
            assert step or (waiting.acquire(timeout=10) and waiting.acquire(timeout=10))
            update(policy)
    assert mixed == 2


def test_stale_rows_are_weighted_back_to_the_weights_that_drew_them():
    policy = tiny_policy()
    drew = copy.deepcopy(policy.model)
    with make(policy) as collector:
        next(collector)
        while collector.runner.open:
            time.sleep(0.001)
        update(policy)
        batch = next(collector)
    ratio = (plain_scores(policy.model, batch)[0] - plain_scores(drew, batch)[0]).exp()[batch["tokens", "sampled"]]
    batch["tokens", "advantage"] = batch["tokens", "sampled"].float()
    metrics = rlkit.Learner(rlkit.GRPOLoss(policy)).step(batch)
    assert (ratio - 1).abs().mean() > 0.05
    assert metrics["loss"] == pytest.approx(-ratio.clamp(max=3).mean().item(), abs=1e-4)


def test_a_slow_episode_holds_up_no_update_until_it_is_due_and_is_then_waited_for():
    policy = tiny_policy()
    tasks, gate, waiting = gated({0})
    with make(policy, tasks, max_staleness=2) as collector:
        for _ in range(2):
            assert 0 not in groups(next(collector))
            assert waiting.acquire(timeout=10)
            update(policy)
        threading.Timer(0.3, gate.set).start()
        assert 0 in groups(next(collector))
        assert collector.metrics["staleness/max"] == 2 and collector.metrics["time/learner_idle"] > 0.2


def test_a_slow_learner_shows_as_the_collectors_idle_time_and_the_buffer_stays_bounded():
    with make(max_staleness=2) as collector:
        next(collector)
        while collector.runner.open:
            time.sleep(0.001)
        time.sleep(0.2)
        assert collector.tasks.draws == 6
        next(collector)
        assert collector.metrics["time/collector_idle"] >= 0.19


@pytest.mark.parametrize("refills", [0, 2])
def test_without_staleness_the_batches_are_those_of_the_plain_collector(refills):
    def some_flat(completion_ids):
        return [ids[0] % 2 for ids in completion_ids]

    def run(**settings):
        with make(tasks=rlkit.Tasks(ROWS, some_flat), refills=refills, **settings) as collector:
            return [next(collector)["tokens", "id"].tolist() for _ in range(4)]

    assert run(max_staleness=0) == run(kind=rlkit.Collector)


def test_refills_replace_flat_groups():
    def every_other_flat(completions, flat):
        return [0.0 if flat[0] else i for i in range(len(completions))]

    rows = [{"prompt": f"question {i}", "flat": i % 2} for i in range(50)]
    policy, replaced = tiny_policy(), 0
    with make(policy, rlkit.Tasks(rows, every_other_flat, shuffle=False), max_staleness=2, refills=20) as collector:
        for _ in range(6):
            assert next(collector)["reward"].tolist() == [0, 1, 0, 1]
            assert collector.metrics["staleness/max"] <= 2
            replaced += collector.metrics["prompts/replaced"]
            update(policy)
    assert replaced >= 6


@pytest.mark.parametrize("resumed", [{"max_staleness": 2}, {"max_staleness": 1}, {"kind": rlkit.Collector}])
def test_resuming_loses_no_prompt_and_doubles_none(resumed):
    tasks, gate, _ = gated({0})
    with make(tasks=tasks, max_staleness=2) as collector:
        batches = [next(collector), next(collector)]
        state = json.loads(json.dumps(collector.state_dict()))
    gate.set()
    for steps in (1, 5):  # The second save comes while tasks of the first still wait.
        with make(tasks=gated(())[0], **resumed) as collector:
            collector.load_state_dict(state)
            batches += [next(collector) for _ in range(steps)]
            state = collector.state_dict()
    with make(tasks=gated(())[0], kind=rlkit.Collector) as collector:
        collector.load_state_dict(state)
        batches += [next(collector) for _ in range(2)]
        assert collector.trainer_state.global_step == 10
    delivered = sorted(pair for b in batches for pair in zip(b["group"].tolist(), b["prompt"], strict=True))
    source = gated(())[0]
    assert delivered == [(task.id, task.prompt) for task in (source.draw() for _ in range(20)) for _ in range(2)]


def test_evaluation_uses_the_current_weights_and_disturbs_no_open_episode():
    def run(evaluate):
        policy, rows = tiny_policy(), {}
        with make(policy, max_staleness=2, max_completion_length=30) as collector:
            for _ in range(3):
                batch = next(collector)
                rows |= {int(row["episode"]): row["tokens", "id"][: row["length"]].tolist() for row in batch}
                if evaluate:
                    rlkit.Evaluator(rlkit.Tasks(ROWS[:3], first_token), collector.engine, **SMALL)()
            update(policy)
            _, batch = rlkit.Evaluator(rlkit.Tasks(ROWS[:3], first_token), collector.engine, **SMALL)()
        expected = plain_scores(policy.model, batch)[0]
        torch.testing.assert_close(batch["tokens", "engine_log_prob"], expected, atol=1e-4, rtol=0)
        return rows

    assert run(evaluate=True) == run(evaluate=False)


def test_weights_are_read_only_on_the_learners_thread_and_the_engine_never_rests():
    threads = set()

    class Watched(rlkit.LocalEngine):
        def _load_weights(self):
            threads.add(threading.current_thread())
            super()._load_weights()

        def rest(self):
            threads.add("rested")

    policy = tiny_policy()
    with make(policy, engine=Watched, max_staleness=2, max_completion_length=20) as collector:
        for _ in range(4):
            next(collector)
            update(policy)
            time.sleep(0.01)
    assert threads == {threading.current_thread()}


def test_an_error_in_the_background_reaches_the_caller_with_its_traceback():
    class Broken(rlkit.LocalEngine):
        def _step(self):
            raise ZeroDivisionError("in the engine")

    with make(engine=Broken) as collector:
        for _ in range(2):
            with pytest.raises(ZeroDivisionError) as caught:
                next(collector)
            assert "_step" in [frame.name for frame in traceback.extract_tb(caught.tb)]


def test_a_hung_engine_stops_the_run_and_does_not_hang_it():
    release = threading.Event()

    class Hung(rlkit.LocalEngine):
        def _step(self):
            assert release.wait(10)
            return []

    with make(engine=Hung, timeout=0.2) as collector:
        for _ in range(2):  # While waiting for a batch, and then at the sync.
            with pytest.raises(rlkit.RunError, match=r"has not ended a step in 0\.2 s"):
                next(collector)
        release.set()


def test_an_interrupt_loses_no_prompt_and_leaves_no_thread():
    before = set(threading.enumerate())
    tasks, gate, _ = gated({1})
    with pytest.raises(KeyboardInterrupt), make(tasks=tasks, max_staleness=0) as collector:
        threading.Timer(0.2, _thread.interrupt_main).start()
        next(collector)
    assert [position["draws"] for position in collector.state_dict()["undelivered"]] == [0, 1]
    gate.set()
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
        assert not thread.is_alive(), thread
    with pytest.raises(rlkit.RunError, match="closed"):
        next(collector)


@pytest.mark.parametrize(
    "flags", [{"max_staleness": -1}, {"ray_address": "auto"}, {"ray_resources": {"CPU": 2}}, {"worker_timeout": 5}]
)
def test_a_flag_that_is_wrong_or_cannot_apply_is_an_error(flags):
    with pytest.raises(rlkit.InputError, match=f"--{next(iter(flags))}"):
        CollectorConfig(**flags)
