"""Calls reward functions on a group of completions, by TRL's convention, and adds them up."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import functools
import inspect
import math
import signal
import statistics
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from rlkit import background
from rlkit.errors import InputError

RewardFunction = Callable[..., Any]
F = TypeVar("F", bound=RewardFunction)

STANDARD_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
ON_REQUEST = ("messages", "stop_reason")
"""Given only to a reward that names them, so that ``**kwargs`` holds what it holds in TRL."""


def threadsafe(function: F) -> F:
    """Mark a plain reward function as safe to run in threads, beside sampling and beside itself."""
    function.threadsafe = True  # type: ignore[attr-defined]
    return function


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
        functions: The reward functions.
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
        self.functions: dict[str, RewardFunction] = {}
        for function in functions:
            if not callable(function):
                raise InputError(f"A reward must be a function, not {function!r}.")
            name = _name(function)
            while name in self.functions:
                name = f"{name}_{len(self.functions)}"
            self.functions[name] = function
        self.weights = dict(zip(self.functions, weights, strict=True))
        self.timeout = timeout

    @property
    def arguments(self) -> set[str]:
        """The arguments that the functions name."""
        parameters = (p for f in self.functions.values() for p in inspect.signature(f).parameters.values())
        return {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}

    def check(self, columns: Sequence[str]) -> None:
        """Raise if a function needs an argument that the data cannot supply. Calls nothing."""
        known = {*STANDARD_ARGUMENTS, *ON_REQUEST, *columns}
        for name, function in self.functions.items():
            for parameter in inspect.signature(function).parameters.values():
                if parameter.kind is parameter.POSITIONAL_ONLY and parameter.default is parameter.empty:
                    raise InputError(f'Rewards are called by keyword. Remove the "/" from the signature of {name}.')
                named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
                if named and parameter.default is parameter.empty and parameter.name not in known:
                    raise InputError(
                        f'The reward {name} needs "{parameter.name}", which is not a column of the data '
                        f"(other columns: {', '.join(columns) or 'none'}) nor one of {', '.join(STANDARD_ARGUMENTS)}. "
                        "Rename the argument or the column."
                    )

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
        for name, function in self.functions.items():
            given = _select(function, arguments, columns)
            if background.is_async(function) or _is_threadsafe(function):
                running[name] = background.submit(function, **given)
            elif not _can_interrupt():
                running[name] = _in_order().submit(function, **given)
            else:
                try:
                    with _interrupt_after(self.timeout):
                        results[name] = function(**given)
                except _Overdue:
                    results.pop(name, None)
                    scores.errors[name] = self._overdue(name)
                except Exception as error:
                    scores.errors[name] = error
                if inspect.isawaitable(results.get(name)):
                    running[name] = background.run_async(results.pop(name))

        async def wait() -> Scores:
            calls = {name: asyncio.wrap_future(call) for name, call in running.items()}
            await asyncio.wait(calls.values(), timeout=self.timeout)
            for name, call in calls.items():
                if call.cancel() or call.cancelled():
                    _in_order.cache_clear()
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

    def _overdue(self, name: str) -> TimeoutError:
        return TimeoutError(f"The reward {name} took more than {self.timeout:g} s. Raise --reward_timeout.")

    def _add_up(self, scores: Scores, results: Mapping[str, Any], size: int) -> Scores:
        for name in self.functions:
            scores.parts[name] = _floats(name, results[name], size) if name in results else [math.nan] * size
        scores.total = [0.0] * size
        scored = [False] * size
        for name, values in scores.parts.items():
            if known := [value for value in values if not math.isnan(value)]:
                # A gap takes its group's mean, which gives no advantage either way; 0 would be a verdict.
                neutral = statistics.fmean(known)
                for i, value in enumerate(values):
                    scored[i] |= not math.isnan(value)
                    scores.total[i] += self.weights[name] * (neutral if math.isnan(value) else value)
        scores.total = [x if ok and not scores.errors else math.nan for x, ok in zip(scores.total, scored, strict=True)]
        return scores


def _name(function: RewardFunction) -> str:
    if isinstance(function, functools.partial):
        return _name(function.func)
    return getattr(function, "__name__", type(function).__name__)


def _is_threadsafe(function: RewardFunction) -> bool:
    inherited = isinstance(function, functools.partial) and _is_threadsafe(function.func)
    return inherited or getattr(function, "threadsafe", False)


def _select(function: RewardFunction, arguments: Mapping[str, Any], columns: Collection[str]) -> dict[str, Any]:
    """The arguments that ``function`` takes. Lists are copies, so that a reward cannot edit the batch."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {
        name: [list(ids) for ids in value]
        if name == "completion_ids"
        else copy.deepcopy(value)
        if isinstance(value, list)
        else value
        for name, value in arguments.items()
        if name in parameters or (takes_all and (name in columns or name not in ON_REQUEST))
    }


def _floats(name: str, result: Any, size: int) -> list[float]:
    try:
        if isinstance(result, str | Mapping):
            raise TypeError
        values = [math.nan if value is None else float(value) for value in result]
    except (TypeError, ValueError):
        raise InputError(
            f"The reward {name} must return a list with a number or None per completion. It returned {result!r:.200}."
        ) from None
    if len(values) != size:
        raise InputError(f"The reward {name} returned {len(values)} values for {size} completions.")
    return [value if math.isfinite(value) else math.nan for value in values]


@functools.cache
def _in_order() -> background.Worker:
    """The one thread for unmarked functions where the caller's own cannot be interrupted."""
    return background.Worker()


class _Overdue(BaseException):
    """Not an ``Exception``, which many reward functions catch and turn into a score of 0."""


def _can_interrupt() -> bool:
    return hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def _interrupt_after(seconds: float) -> Iterator[None]:
    """Raise ``_Overdue`` in the main thread, each second from then on, since a bare ``except`` may swallow it.

    The timer reaches code that holds the GIL. The thread reaches code that took the timer for its own time-outs.
    """
    active, overdue, finished = True, False, threading.Event()

    def interrupt(*_: object) -> None:
        nonlocal overdue
        if active:
            overdue = True
            raise _Overdue

    def watch(thread: int) -> None:
        while not finished.wait(1.0 if overdue else seconds):
            signal.pthread_kill(thread, signal.SIGVTALRM)

    handlers = {number: signal.signal(number, interrupt) for number in (signal.SIGALRM, signal.SIGVTALRM)}
    watcher = threading.Thread(target=watch, args=(threading.get_ident(),), name="rlkit-reward-timer", daemon=True)
    watcher.start()
    started = time.monotonic()
    left, interval = signal.setitimer(signal.ITIMER_REAL, seconds, 1.0)
    try:
        yield
    finally:
        active = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        finished.set()
        watcher.join()
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if left:
            signal.setitimer(signal.ITIMER_REAL, max(left - (time.monotonic() - started), 1e-3), interval)
    if overdue:
        raise _Overdue
