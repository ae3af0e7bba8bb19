"""Spends samples on the prompts that are neither solved nor hopeless."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rlkit.errors import InputError, expect
from rlkit.tasks.task import Task, TaskSource, report_rewards

_LONGEST_STREAK = 3
_FLAT = 0.1
"""A group has no spread if its rewards lie within this share of the range of recent rewards."""
_RANGE_MEMORY = 128
"""The number of groups over which that range forgets an outlier."""
_MEMORY = 32
"""The number of visits over which a rate is averaged."""


class DifficultyCurriculum:
    """Wraps a task source, and skips the prompts whose groups are unlikely to have different rewards.

    A prompt's *streak* is how many of its latest groups in a row had equal rewards: positive for successes, and
    negative for failures. For each streak, the curriculum measures how often a prompt's next group's rewards vary. A
    prompt is kept in proportion to that rate. One that has not been tried is always kept.

    Args:
        source: ``Tasks``, a ``Mixture``, or another source whose tasks have a ``key``.
        min_probability: The least chance that a prompt is kept in an epoch, so that none is lost for good.
        seed: Decides which prompts are skipped.
    """

    def __init__(self, source: TaskSource, min_probability: float = 0.05, seed: int = 0) -> None:
        expect(source, "draw", "tasks such as rlkit.Tasks(data, rewards)")
        if not 0.001 <= min_probability <= 1:
            raise InputError(f"The curriculum's min_probability must be from 0.001 to 1, not {min_probability}.")
        if getattr(source, "size", None) == 1:
            raise InputError("A curriculum chooses among rows of data, and these tasks have only one.")
        self.source, self.min_probability, self.seed = source, min_probability, seed
        self._range: list[float] = []
        self._latest: dict[str, Any] = {}
        self._restore({"draws": 0, "offers": 0})

    def draw(self) -> Task:
        while True:
            self._latest = copy.deepcopy(self._position())
            task = self.source.draw()
            if task.key is None:
                raise InputError(f"A curriculum knows a prompt by its task's key, and {task.origin} has none.")
            self._offers += 1
            if np.random.default_rng([self.seed, self._offers, 2]).random() < self.probability(task.key):
                self._draws += 1
                return replace(task, id=self._draws - 1, drawn_from=("", task))

    def probability(self, key: str) -> float:
        """The chance that the prompt with this key is kept when its turn next comes."""
        if key not in self._streaks:
            return 1.0
        return max(self.min_probability, self._rate(self._streaks[key]) / max(map(self._rate, range(-1, 2))))

    def observe(self, task: Task, rewards: Sequence[float]) -> None:
        if task.drawn_from is None or task.key is None:
            raise InputError(f"{task.origin} was not drawn from this curriculum.")
        report_rewards(self.source, task.drawn_from[1], rewards)
        if len(scored := [reward for reward in rewards if math.isfinite(reward)]) < 2:
            return
        own = [min(scored), max(scored)]
        faded = [old + (new - old) / _RANGE_MEMORY for old, new in zip(self._range, own, strict=False)]
        low, high = self._range = [min(own + faded), max(own + faded)]
        has_spread = max(scored) - min(scored) > _FLAT * (high - low)
        if (streak := self._streaks.get(task.key)) is not None:
            hits, visits = self._outcomes[streak]
            keep = 1 - 1 / _MEMORY
            self._outcomes[streak] = [keep * hits + has_spread, keep * visits + 1]
        if has_spread:
            self._streaks[task.key] = 0
        else:
            side = 1 if scored[0] > (low + high) / 2 else -1
            self._streaks[task.key] = side * min(max((streak or 0) * side, 0) + 1, _LONGEST_STREAK)

    def bookmark(self) -> dict[str, Any]:
        """A state from which ``draw`` gives the latest task again. Without the streaks, it is small and skips none."""
        return self._latest

    def state_dict(self) -> dict[str, Any]:
        heard = {"streaks": dict(self._streaks), "outcomes": list(self._outcomes), "range": self._range}
        return self._position() | heard

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "offers" not in state:
            raise InputError("The position was saved without a curriculum. Go on without one, or start a new run.")
        self.source.load_state_dict(state["source"])
        self._restore(state)

    def _restore(self, state: dict[str, Any]) -> None:
        self._draws: int = state["draws"]
        self._offers: int = state["offers"]
        self._streaks: dict[str, int] = dict(state.get("streaks", {}))
        self._range = state.get("range", [])
        # By streak; a negative one counts from the end. Until it is measured, a longer streak promises less.
        streaks = [*range(_LONGEST_STREAK + 1), *range(-_LONGEST_STREAK, 0)]
        self._outcomes: list[list[float]] = list(state.get("outcomes", [[2 / 4 ** abs(x), 2.0] for x in streaks]))

    def _position(self) -> dict[str, Any]:
        return {"draws": self._draws, "offers": self._offers, "source": self.source.state_dict()}

    def _rate(self, streak: int) -> float:
        hits, visits = self._outcomes[streak]
        return hits / visits + 1e-6
