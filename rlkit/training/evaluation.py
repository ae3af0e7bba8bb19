"""A policy's reward on held-out tasks."""

from __future__ import annotations

import itertools
import math
import operator
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tensordict import TensorDict

from rlkit.collectors.player import Player
from rlkit.collectors.rollout import make_rollout
from rlkit.collectors.tally import Tally
from rlkit.data import from_rows, group_rewards
from rlkit.engines import Engine
from rlkit.envs import Task
from rlkit.errors import InputError, expect
from rlkit.random_state import keeping_random_state
from rlkit.training.metrics import batch_metrics

Evaluate = Callable[[], tuple[dict[str, float], TensorDict | None]]
"""Gives the metrics of the model as it is now and, if it sampled, the episodes."""

_Z = statistics.NormalDist().inv_cdf(0.975)
_EPISODES_AT_ONCE = 1024
_MOST_STREAMED = 100_000


class Evaluator:
    """Plays each task once, with the same random streams every time. It changes no training result.

    Args:
        tasks: ``Tasks``, a ``Mixture`` or a list of ``Task``. One without a length may have up to 100,000.
        engine: Usually ``collector.engine``, which is safe to use between steps in every mode.
        settings: As for ``Collector``. ``num_generations`` is 1 by default.
    """

    def __init__(self, tasks: Iterable[Task], engine: Engine, **settings: Any) -> None:
        most = max(operator.length_hint(tasks), _MOST_STREAMED)
        self.tasks = list(itertools.islice(tasks, most + 1))
        if len(self.tasks) > most:
            raise InputError(f"There are over {most:,} tasks to evaluate, perhaps without end. Pass --eval_prompts.")
        for task in self.tasks:
            expect(task, "rubric", "each task to come from rlkit.Tasks(data, rewards)")
        self.player = Player(engine, make_rollout(**{"num_generations": 1} | settings))

    def __call__(self) -> tuple[dict[str, float], TensorDict]:
        """The metrics, and the episodes as a batch.

        ``reward_low`` and ``reward_high`` bound a 95% interval over tasks. ``pass@k`` is the unbiased estimate
        that one of k episodes gets a reward of at least 1.
        """
        size = self.player.rollout.num_generations
        tasks, groups, tally = iter(self.tasks), [], Tally()
        with keeping_random_state():  # Rewards and envs may draw from the global generators.
            while some := list(itertools.islice(tasks, max(1, _EPISODES_AT_ONCE // size))):
                groups += self.player.play(some)
        self.player.engine.rest()
        tally.add(groups)
        tally.require_proven()
        if not (rows := [row for group in groups for row in group.rows]):
            raise InputError("There is nothing to evaluate: no task is left after those whose prompts are too long.")
        batch = from_rows(rows)
        rewards = {group: values for group, values in group_rewards(batch).items() if values}
        metrics = batch_metrics(batch) | dict(tally.counts) | {"prompts": len(rewards)}
        if size == 1:
            del metrics["frac_reward_zero_std"]
        if rewards:
            means = [statistics.fmean(values) for values in rewards.values()]
            metrics["reward"] = statistics.fmean(means)
            metrics["reward_low"], metrics["reward_high"] = interval(means)
        for k in sorted({size, *(2**i for i in range(size.bit_length()))}):
            chances = [pass_at_k(len(x), sum(r >= 1 for r in x), k) for x in rewards.values() if len(x) >= k]
            if chances:
                metrics[f"pass@{k}"] = statistics.fmean(chances)
        return metrics, batch


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold one that passed (Chen et al., 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def interval(values: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the mean: Wilson's for values of 0 and 1, which stays honest at 0% and 100%; else normal."""
    count, mean = len(values), statistics.fmean(values)
    if set(values) <= {0.0, 1.0}:
        shrink = 1 + _Z**2 / count
        centre = (mean + _Z**2 / (2 * count)) / shrink
        half = _Z * math.sqrt(mean * (1 - mean) / count + _Z**2 / (4 * count**2)) / shrink
        return max(0.0, centre - half), min(1.0, centre + half)
    half = _Z * statistics.stdev(values) / math.sqrt(count) if count > 1 else math.nan
    return mean - half, mean + half
