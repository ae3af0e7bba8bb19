import itertools
import math
import random
import statistics

import pytest
import torch
from tiny import tiny_policy

from rlkit import Collector, Evaluator, GroupAdvantage, GRPOLoss, Learner, LocalEngine, Tasks
from rlkit.data import from_rows
from rlkit.training import batch_metrics
from rlkit.training.scores import interval, pass_at_k


@pytest.mark.parametrize(("samples", "passed", "k"), [(5, 2, 1), (5, 2, 3), (6, 0, 2), (4, 1, 4)])
def test_pass_at_k_is_the_share_of_subsets_that_pass(samples, passed, k):
    subsets = list(itertools.combinations(range(samples), k))
    assert pass_at_k(samples, passed, k) == pytest.approx(statistics.fmean(min(s) < passed for s in subsets))


@pytest.mark.parametrize("draw", [lambda rng: float(rng.random() < 0.1), lambda rng: rng.gauss(0.1, 2)])
def test_the_interval_covers_the_mean_95_times_in_100(draw):
    rng = random.Random(0)
    bounds = [interval([draw(rng) for _ in range(80)]) for _ in range(600)]
    assert 0.92 < statistics.fmean(low <= 0.1 <= high for low, high in bounds) < 0.98


def test_evaluation_reports_each_task_once():
    def given(marks):
        return marks[0]

    rows = [{"prompt": "a", "marks": marks} for marks in ([1, 0, 0, 0], [0, 0, 0, 0], [1, 1, None, 1])]
    metrics, batch = Evaluator(
        Tasks(rows, [given]), LocalEngine(tiny_policy()), num_generations=4, max_completion_length=2
    )()
    assert len(batch) == 12
    expected = {"reward": 1 / 3, "pass@1": 1 / 3, "pass@2": 1.5 / 3, "pass@4": 2 / 3, "prompts": 3, "unscored": 1}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_evaluating_changes_no_training_result():
    def noisy(completions):
        return [random.random() for _ in completions]

    def train(evaluating):
        random.seed(0)
        policy, tasks = tiny_policy(), Tasks(["a", "b", "c"], [noisy])
        engine, learner = LocalEngine(policy), Learner(GRPOLoss(policy), 1e-2)
        for batch in itertools.islice(Collector(tasks, engine, 2, max_completion_length=4), 3):
            learner.step(GroupAdvantage()(batch))
            if evaluating:
                Evaluator(tasks, engine, max_completion_length=6)()
        return torch.nn.utils.parameters_to_vector(policy.parameters())

    assert torch.equal(train(True), train(False))


def test_metrics_count_each_episode_once_and_no_padding():
    def row(group, episode, sampled, reward, reason, task):
        tokens = {"id": [1] * (sampled + 2), "sampled": [False, False] + [True] * sampled}
        scored = {"reward": reward, "rewards": {"r": reward}, "stop_reason": reason, "task": task}
        return {"tokens": tokens, "group": group, "episode": episode, **scored}

    rows = [(0, 0, 2, 1, "stop", "x"), (0, 0, 3, 1, "stop", "x"), (0, 1, 9, 0, "length", "x")]
    rows += [(1, 2, 1, 4, "stop", "y"), (1, 3, 2, math.nan, "error", "y")]
    metrics = batch_metrics(from_rows([row(*values) for values in rows]))
    expected = {
        "reward": 5 / 3,
        "reward_std": statistics.stdev([1, 0, 4]),
        "rewards/r/mean": 5 / 3,
        "frac_reward_zero_std": 0.5,
        "frac_reward_missing": 0.25,
        "completions/mean_length": 17 / 4,
        "completions/max_length": 9,
        "completions/mean_terminated_length": 3,
        "completions/max_terminated_length": 5,
        "completions/clipped_ratio": 0.25,
        "stop_reason/error": 0.25,
        "stop_reason/timeout": 0,
        "tasks/x/reward": 0.5,
        "tasks/y/reward": 4,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
