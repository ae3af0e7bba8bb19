"""Runs several rewards on a group of completions, and adds them up."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from rlkit import background
from rlkit.errors import InputError
from rlkit.rewards.reward import Reward, RewardFunction

_ENV = "env"
"""The name under which a batch keeps the env's own reward."""


@dataclass
class Scores:
    """A group's rewards. NaN means not scored.

    Attributes:
        total: The weighted sum, per completion.
        parts: Each function's own values, by its name.
        tokens: By a completion's number, the weighted sum for each token, where a function gave values per token.
        errors: What each function that failed raised, by its name.
        metrics: What the functions passed to ``log_metric``.
        extra: What they passed to ``log_extra``: a value per completion.
    """

    total: list[float] = field(default_factory=list)
    parts: dict[str, list[float]] = field(default_factory=dict)
    tokens: dict[int, list[float]] = field(default_factory=dict)
    errors: dict[str, BaseException] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extra: dict[str, list[Any]] = field(default_factory=dict)


class Rubric:
    """A weighted sum of reward functions.

    Each is called once per group, by keyword, with ``prompts``, ``completions``, ``completion_ids`` and
    each column of the task as lists, and returns a float or ``None`` per completion. Instead of a float, it may
    return a list with one for each of the completion's ids.

    Functions that await, and ``@threadsafe`` ones, run during generation. Others run on the main thread, one call at a
    time, as TRL's do: many use signals or global state.

    Args:
        functions: The reward functions. A name that is taken, or is ``env``, gets the function's position added.
        weights: One per function; 1 by default.
        timeout: Seconds after which a call counts as failed. Time in a queue does not count.
    """

    def __init__(
        self, functions: Sequence[RewardFunction], weights: Sequence[float] | None = None, timeout: float = 300.0
    ) -> None:
        weights = [1.0] * len(functions) if weights is None else list(weights)
        if len(weights) != len(functions):
            raise InputError(f"Got {len(weights)} reward weights for {len(functions)} rewards. Give one for each.")
        if not all(map(math.isfinite, weights)) or not 0 < timeout <= 1e6:
            raise InputError(f"Reward weights must be finite ({weights}), and the time-out in (0, 1e6] ({timeout}).")
        self.timeout = timeout
        self._rewards: dict[str, Reward] = {}
        for position, reward in enumerate(map(Reward, functions, weights)):
            while reward.name in (_ENV, *self._rewards):
                reward.name += f"_{position}"
            self._rewards[reward.name] = reward

    @property
    def arguments(self) -> set[str]:
        """The arguments that the functions name."""
        return {name for reward in self._rewards.values() for name in reward.arguments}

    @property
    def weights(self) -> dict[str, float]:
        """Each reward's weight, by its name in a batch."""
        return {name: reward.weight for name, reward in self._rewards.items()}

    def check(self, columns: Sequence[str]) -> None:
        """Raise if a function needs an argument that the data cannot supply. Calls nothing."""
        for reward in self._rewards.values():
            reward.check(columns)

    def submit(
        self, columns: Collection[str] = (), /, *, completions: Sequence[Any], **arguments: Any
    ) -> Future[Scores]:
        """Score one group. ``arguments`` are the functions' other keywords; ``columns`` names those from the data."""
        scores = Scores()

        def log_extra(column: str, values: Sequence[Any]) -> None:
            if len(values := list(values)) != len(completions):
                raise InputError(f'log_extra("{column}") got {len(values)} values for {len(completions)} completions.')
            scores.extra[column] = values

        arguments |= {
            "completions": completions,
            "log_metric": lambda name, value: scores.metrics.setdefault(name, []).append(float(value)),
            "log_extra": log_extra,
        }
        calls = {
            name: background.call_reward(functools.partial(x.function, **x.select(arguments, columns)), self.timeout)
            for name, x in self._rewards.items()
        }
        lengths = [len(ids) for ids in arguments.get("completion_ids", ())]
        return background.gather(calls.values(), lambda: self._collect(calls, scores, len(completions), lengths))

    def _collect(self, calls: Mapping[str, Future[Any]], scores: Scores, size: int, lengths: list[int]) -> Scores:
        for name, call in calls.items():
            if isinstance(error := call.exception(), background.Overdue):
                error = TimeoutError(f"The reward {name} took more than {self.timeout:g} s. Raise --reward_timeout.")
            if error is not None:
                scores.errors[name], scores.parts[name] = error, [math.nan] * size
                continue
            reward = self._rewards[name]
            scores.parts[name], tokens = reward.values(call.result(), size, lengths)
            for i, values in tokens.items():
                before = scores.tokens.get(i, [0.0] * len(values))
                scores.tokens[i] = [x + reward.weight * y for x, y in zip(before, values, strict=True)]
        weighted = [[self._rewards[name].weight * x for x in values] for name, values in scores.parts.items()]
        scores.total = [math.nan] * size if scores.errors or not weighted else add_up(weighted)
        return scores


def add_up(parts: Sequence[Sequence[float]]) -> list[float]:
    """Each completion's sum of a group's rewards, in which NaN is a missing score.

    A missing score takes the mean of that reward in the group, which gives no advantage either way; 0 would be a
    verdict. A completion that no reward scored gets NaN.
    """
    means = [statistics.fmean([x for x in values if not math.isnan(x)] or [0.0]) for values in parts]
    return [
        math.nan
        if all(map(math.isnan, own))
        else sum(mean if math.isnan(x) else x for x, mean in zip(own, means, strict=True))
        for own in zip(*parts, strict=True)
    ]
