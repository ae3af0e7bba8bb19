"""A policy's reward on held-out tasks."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from tensordict import TensorDict

from rlkit.data import from_rows
from rlkit.engines import Engine
from rlkit.envs import Task
from rlkit.episodes import EpisodeRunner
from rlkit.episodes.failures import FailureMonitor
from rlkit.episodes.settings import make_settings
from rlkit.errors import InputError, expect
from rlkit.random_state import keeping_random_state
from rlkit.training.metrics import batch_metrics
from rlkit.training.scores import Ranges, held_out_scores

Evaluate = Callable[[], tuple[dict[str, float], TensorDict | None]]
"""Gives the metrics of the model as it is now and, if it sampled, the episodes."""

_EPISODES_AT_ONCE = 1024
_MOST_STREAMED = 100_000


class Evaluator:
    """Evaluates on held-out tasks, with the same seeds every time. Evaluating does not affect training.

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
        if len({task.id for task in self.tasks}) < len(self.tasks):  # Else they would repeat each other's samples.
            self.tasks = [replace(task, id=number) for number, task in enumerate(self.tasks)]
        self.runner = EpisodeRunner(engine, make_settings(**{"num_generations": 1} | settings))
        if self.runner.settings.min_generations:
            raise InputError("An evaluation plays every episode, so it takes no min_generations.")
        self._ranges: Ranges = {}

    def __call__(self) -> tuple[dict[str, float], TensorDict]:
        """The metrics, and the episodes as a batch.

        ``reward_low`` and ``reward_high`` bound a 95% interval over tasks. ``rewards/<name>/pass@k`` is the unbiased
        estimate that one of k episodes gets at least 1 from that reward. A missing reward counts as 0, or as the worst
        value that this evaluator has had from it.
        """
        size = self.runner.settings.num_generations
        tasks, groups, failures = iter(self.tasks), [], FailureMonitor()
        with keeping_random_state(), contextlib.closing(self.runner):  # Users' code may use the global generators.
            while some := list(itertools.islice(tasks, max(1, _EPISODES_AT_ONCE // size))):
                groups += self.runner.run(some)
        self.runner.engine.rest()
        failures.add(groups)
        failures.require_proven()
        if not (rows := [row for group in groups for row in group.rows]):
            raise InputError("There is nothing to evaluate: no task is left after those whose prompts are too long.")
        batch = from_rows(rows)
        skipped = {group.id for group in groups if group.too_long}
        scores = held_out_scores([task for task in self.tasks if task.id not in skipped], batch, size, self._ranges)
        metrics = batch_metrics(batch) | dict(failures.counts) | scores
        if size == 1:
            del metrics["frac_reward_zero_std"]
        return metrics, batch

    def state_dict(self) -> dict[str, Any]:
        """The range of each reward so far."""
        return {"reward ranges": dict(self._ranges)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._ranges = dict(state.get("reward ranges", {}))
