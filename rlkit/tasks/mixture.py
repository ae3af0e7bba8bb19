"""Several task sources as one."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rlkit.errors import InputError
from rlkit.tasks.task import Task, TaskSource, report_rewards
from rlkit.tasks.tasks import draw_seed


class Mixture:
    """Draws each task from one of several sources, picked at random by weight. A task keeps its env and rewards.

    Args:
        sources: By name. The name becomes ``Task.name``, under which metrics are also logged.
        weights: By name, or in the order of ``sources``; equal by default. Only their ratios count.
        seed: Decides the picks, and the tasks' own seeds.
    """

    def __init__(
        self,
        sources: Mapping[str, TaskSource],
        weights: Mapping[str, float] | Sequence[float] | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(sources, Mapping) or not sources or not all(hasattr(s, "draw") for s in sources.values()):
            raise InputError('A mixture needs task sources by name, such as {"maths": Tasks(...)}.')
        if isinstance(weights, Mapping):
            if set(weights) != set(sources):
                raise InputError(f"The weights name {list(weights)}, but the sources are {list(sources)}.")
            weights = [weights[name] for name in sources]
        weights = [1.0] * len(sources) if weights is None else list(weights)
        if len(weights) != len(sources) or min(weights) < 0 or not 0 < sum(weights) < math.inf:
            raise InputError(f"Give each of {list(sources)} a weight of 0 or more, not all 0. Got {weights}.")
        if seed < 0:
            raise InputError(f"The seed must be 0 or more, not {seed}.")
        self.sources, self.seed = dict(sources), seed
        self.weights = {name: weight / sum(weights) for name, weight in zip(sources, weights, strict=True)}
        self.draws = 0

    def __iter__(self) -> Iterator[Task]:
        """Each task of each source once, whatever the weights. Sources take turns, so that any start has them all."""
        passes = []
        for name, source in self.sources.items():
            if not isinstance(source, Iterable):
                raise InputError(f'The source "{name}" cannot be evaluated on. Give it an __iter__ over its tasks.')
            passes.append(zip(itertools.repeat(name), source))
        in_turn = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*passes)))
        return (_named(task, name, id=number) for number, (name, task) in enumerate(in_turn))

    def draw(self) -> Task:
        seed = draw_seed(self.seed, self.draws)
        # The second word keeps the pick apart from what an env draws from the same seed.
        pick = np.random.default_rng([seed, 1]).choice(len(self.weights), p=list(self.weights.values()))
        name = list(self.sources)[pick]
        task = _named(self.sources[name].draw(), name, id=self.draws, seed=seed)
        self.draws += 1
        return task

    def observe(self, task: Task, rewards: Sequence[float]) -> None:
        """Pass the rewards on to the task's source, with the task as that source gave it."""
        if task.drawn_from is None or task.drawn_from[0] not in self.sources:
            raise InputError(f"{task.origin} was not drawn from this mixture of {list(self.sources)}.")
        name, original = task.drawn_from
        report_rewards(self.sources[name], original, rewards)

    def state_dict(self) -> dict[str, Any]:
        return {"draws": self.draws, "sources": {name: source.state_dict() for name, source in self.sources.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if set(saved := state.get("sources", {})) != set(self.sources):
            raise InputError(
                f"The saved mixture had the sources {list(saved)}, and this one has {list(self.sources)}. "
                "Put them back as they were, or start a new run."
            )
        for name, source in self.sources.items():
            source.load_state_dict(saved[name])
        self.draws = state["draws"]


def _named(task: Task, name: str, **changes: Any) -> Task:
    changes |= {"key": None if task.key is None else f"{name}/{task.key}", "drawn_from": (name, task)}
    return dataclasses.replace(task, name=f"{name}/{task.name}" if task.name else name, **changes)
