"""Runs several rewards on a group of completions, and adds them up."""

from __future__ import annotations

import asyncio
import functools
import inspect
import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from rlkit import background
from rlkit.errors import InputError
from rlkit.rewards.reward import Reward, RewardFunction
from rlkit.rewards.time_limit import Interrupted, call_within, can_interrupt

_ENV = "env"
"""The name under which a batch keeps the env's own reward."""


@dataclass
class Scores:
    """A group's rewards. NaN means not scored.

    Attributes:
        total: The weighted sum, per completion.
        parts: Each function's own values, by its name.
        errors: What each function that failed raised, by its name.
        metrics: What the functions passed to ``log_metric``.
        extra: What they passed to ``log_extra``: a value per completion.
    """

    total: list[float] = field(default_factory=list)
    parts: dict[str, list[float]] = field(default_factory=dict)
    errors: dict[str, BaseException] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extra: dict[str, list[Any]] = field(default_factory=dict)


class Rubric:
    """Reward functions with their weights.

    Each is called once per group, by keyword, with ``prompts``, ``completions``, ``completion_ids`` and
    each column of the task as lists, and returns a float or ``None`` per completion.

    Async and ``@threadsafe`` functions run beside sampling. Other functions run on the collecting thread,
    between decoding steps, as TRL's do: many use signals or global state.

    Args:
        functions: The reward functions. A name that is taken, or is ``env``, gets the function's position added.
        weights: One per function; 1 by default.
        timeout: Seconds after which a call counts as failed.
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
        results: dict[str, Any] = {}
        running: dict[str, Future[Any]] = {}
        for name, reward in self._rewards.items():
            given = reward.select(arguments, columns)
            if reward.concurrent:
                running[name] = background.submit(reward.function, **given)
            elif not can_interrupt():
                running[name] = _in_order().submit(reward.function, **given)
            else:
                try:
                    results[name] = self._call_here(name, functools.partial(reward.function, **given))
                except Exception as error:
                    scores.errors[name] = error
                if inspect.isawaitable(results.get(name)):
                    running[name] = background.run_async(results.pop(name))

        async def wait() -> Scores:
            calls = {name: asyncio.wrap_future(call) for name, call in running.items()}
            await asyncio.wait(calls.values(), timeout=self.timeout)
            for name, call in calls.items():
                if call.cancel() or call.cancelled():
                    if not self._rewards[name].concurrent:
                        _in_order.cache_clear()  # The call may still hold that thread.
                    scores.errors[name] = self._overdue(name)
                elif (error := call.exception()) is not None:
                    scores.errors[name] = error
                else:
                    results[name] = call.result()
            return self._add_up(scores, results, len(completions))

        if running:
            return background.run_async(wait())
        done: Future[Scores] = Future()
        done.set_result(self._add_up(scores, results, len(completions)))
        return done

    def _call_here(self, name: str, call: Callable[[], Any]) -> Any:
        try:
            return call_within(self.timeout, call)
        except Interrupted:
            raise self._overdue(name) from None
        except SystemExit as error:
            if isinstance(error.code, int) and error.code > 128:  # From a signal's handler: the run is being stopped.
                raise
            raise background.failure(error) from None

    def _overdue(self, name: str) -> TimeoutError:
        return TimeoutError(f"The reward {name} took more than {self.timeout:g} s. Raise --reward_timeout.")

    def _add_up(self, scores: Scores, results: Mapping[str, Any], size: int) -> Scores:
        for name, reward in self._rewards.items():
            scores.parts[name] = reward.values(results[name], size) if name in results else [math.nan] * size
        scores.total = [0.0] * size
        scored = [False] * size
        for name, values in scores.parts.items():
            if known := [value for value in values if not math.isnan(value)]:
                # A gap takes its group's mean, which gives no advantage either way; 0 would be a verdict.
                neutral = statistics.fmean(known)
                for i, value in enumerate(values):
                    scored[i] |= not math.isnan(value)
                    scores.total[i] += self._rewards[name].weight * (neutral if math.isnan(value) else value)
        scores.total = [x if ok and not scores.errors else math.nan for x, ok in zip(scores.total, scored, strict=True)]
        return scores


@functools.cache
def _in_order() -> background.Worker:
    """The one thread for unmarked functions where the caller's own cannot be interrupted."""
    return background.Worker()
