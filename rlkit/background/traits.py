"""What can be told of a function that decides where it runs."""

from __future__ import annotations

import contextlib
import dis
import functools
import gc
import inspect
import signal
import sys
import time
import types
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlkit.background.call import Interrupted
from rlkit.background.main_thread import is_main
from rlkit.background.threads import submit

Function = Callable[..., Any]

_LONG_WAIT = 0.01
_QUICK_CALLS = 20
"""After so many calls in a row without a long wait, a function no longer counts as one that waits."""
_FAR_OFF = 1e7
_MOST_SEARCHED = 1000
_ROUTINES = (types.FunctionType, types.MethodType)
_AWAITS = {"GET_AWAITABLE", "GET_AITER"}


def layers(function: Function) -> list[Any]:
    """The function, and what it is a ``partial`` of."""
    found: list[Any] = [function]
    while isinstance(found[-1], functools.partial):
        found.append(found[-1].func)
    return found


def is_threadsafe(function: Function) -> bool:
    """Whether it is marked so, or is a method of a class that is."""
    parts = layers(function)
    return any(getattr(part, "threadsafe", False) is True for part in (*parts, getattr(parts[-1], "__self__", None)))


def is_async(function: Function) -> bool:
    """Whether it, or the ``__call__`` of a callable object, is an ``async def``."""
    return bool((code := _code(function)) and code.co_flags & inspect.CO_COROUTINE)


def ever_awaits(function: Function) -> bool:
    return _has_await(_code(function))


def _code(function: Function) -> types.CodeType | None:
    inner = layers(function)[-1]
    code = getattr(inner if type(inner) in _ROUTINES else type(inner).__call__, "__code__", None)
    return code if isinstance(code, types.CodeType) else None


@functools.lru_cache(1024)
def _has_await(code: types.CodeType) -> bool:
    return any(instruction.opname in _AWAITS for instruction in dis.get_instructions(code))


@dataclass
class Habits:
    """What the calls of a plain function have shown.

    Attributes:
        needs_main: It has used signals, or has had to be interrupted while it computed.
    """

    needs_main: bool = False
    _credit: int = 0
    _measure: bool = True

    @property
    def waits(self) -> bool:
        """Whether it spends its time waiting, as for a server, and may do so on a thread."""
        return self._credit > 0 and not self.needs_main

    def observe(self, function: Callable[[], Any]) -> Any:
        """Call it. The exact measure costs more, so it is taken at the first call, and after one that was slow."""
        exact, interrupted = self._measure and is_main(), False
        before, start, computed = _schedule() if exact else None, time.monotonic(), time.thread_time()
        try:
            with self._noting_alarms() if exact else contextlib.nullcontext():
                return function()
        except (ValueError, Interrupted) as error:
            interrupted = isinstance(error, Interrupted)
            self.needs_main |= "main thread" in str(error)
            raise
        finally:
            computed = time.thread_time() - computed
            idle = time.monotonic() - start - computed
            if before and (after := _schedule()):
                # A thread that waits for the GIL wakes at each switch interval.
                sleeps, queued = after[0] - before[0], after[1] - before[1]
                idle = idle - queued - sleeps * sys.getswitchinterval() if sleeps else 0.0
            waited = idle > max(_LONG_WAIT, computed / 2)
            self.needs_main |= interrupted and is_main() and not waited
            self._measure = waited or (exact and time.monotonic() - start - computed > _LONG_WAIT)
            if not waited:
                self._credit = max(0, self._credit - 1)
            elif exact or self._credit:
                self._credit = _QUICK_CALLS

    @contextlib.contextmanager
    def _noting_alarms(self) -> Iterator[None]:
        """Sets an alarm that never rings, to see if the function replaces it."""
        if any(signal.getitimer(signal.ITIMER_REAL)):
            yield
            return
        signal.setitimer(signal.ITIMER_REAL, _FAR_OFF, _FAR_OFF)
        try:
            yield
        finally:
            self.needs_main |= signal.setitimer(signal.ITIMER_REAL, 0)[1] != _FAR_OFF


_habits: dict[Any, Habits] = {}


def habits(function: Function) -> Habits:
    """Shared by all the instances of a method or a closure."""
    inner = layers(function)[-1]
    inner = inner if isinstance(inner, type) else inspect.unwrap(inner)
    return _habits.setdefault(getattr(inner, "__code__", inner if isinstance(inner, type) else type(inner)), Habits())


def _schedule() -> tuple[int, float] | None:
    """How often this thread has gone to sleep, and for how many seconds it has waited for a core. Linux only."""
    try:
        import resource

        queued = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw, queued
    except (AttributeError, OSError):
        return None


def is_tied_to_a_thread(function: Function) -> bool:
    """Whether it can reach an object that works only on the thread that made it.

    Those are sqlite's connections, and greenlets, on which Playwright's sync API is built.
    """
    connection = getattr(sys.modules.get("sqlite3"), "Connection", ())
    greenlet = getattr(sys.modules.get("greenlet"), "greenlet", ())
    return bool(connection or greenlet) and any(
        issubclass(type(x), greenlet) or (issubclass(type(x), connection) and submit(_refuses, x).result())
        for x in _reachable(function)
    )


def _refuses(connection: Any) -> bool:
    try:
        connection.cursor()
    except connection.ProgrammingError:
        return True
    return False


def _reachable(start: Any) -> Iterator[Any]:
    """The nearest objects: attributes, items, closures, and the globals that a function names."""
    seen, queue = {id(start)}, deque([start])
    while queue:
        yield (x := queue.popleft())
        if len(seen) > _MOST_SEARCHED or issubclass(type(x), type | types.ModuleType):
            continue
        if type(x) is types.FunctionType:
            near = [x.__closure__, x.__defaults__, *map(x.__globals__.get, x.__code__.co_names)]
        else:
            near = [] if type(x) in (list, tuple, dict, set) and len(x) > _MOST_SEARCHED // 4 else gc.get_referents(x)
        for other in filter(gc.is_tracked, near):
            if id(other) not in seen:
                seen.add(id(other))
                queue.append(other)
