"""What the calls of a plain function have shown: whether it waits, and whether it needs the main thread."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rlkit.background.call import Interrupted
from rlkit.background.main_thread import is_main
from rlkit.background.traits import Function, layers

_LONG_WAIT = 0.01
_QUICK_CALLS, _MOST_QUICK_CALLS = 20, 10_000
"""After so many calls in a row without a long wait, a function no longer counts as one that waits.

The number grows each time that this proves wrong, as for an env whose last step alone is slow.
"""
_FAR_OFF = 1e7
_WRONG_THREAD = re.compile("(main|same|different|event loop in) thread")


@dataclass
class Habits:
    """Of one function.

    Attributes:
        needs_main: It has used signals or an object of the main thread, or has been interrupted while it computed.
    """

    needs_main: bool = False
    _credit: int = 0
    _span: int = 0

    @property
    def waits(self) -> bool:
        """Whether it spends its time waiting, as for a server, and may do so on a thread."""
        return self._credit > 0 and not self.needs_main

    def observe(self, function: Callable[[], Any]) -> Any:
        """Call it. On another thread than the main one, a wait cannot be told from a busy machine."""
        on_main, interrupted = is_main(), False
        before, start, computed = _schedule() if on_main else None, time.monotonic(), time.thread_time()
        try:
            with self._noting_alarms() if on_main else contextlib.nullcontext():
                return function()
        except (Exception, Interrupted) as error:
            interrupted = isinstance(error, Interrupted)
            self.needs_main |= bool(_WRONG_THREAD.search(str(error)))
            raise
        finally:
            computed = time.thread_time() - computed
            idle = time.monotonic() - start - computed
            if idle > _LONG_WAIT and before and (after := _schedule()):
                # A thread that waits for the GIL wakes at each switch interval.
                sleeps, queued = after[0] - before[0], after[1] - before[1]
                idle = idle - queued - sleeps * sys.getswitchinterval() if sleeps else 0.0
            waited = idle > max(_LONG_WAIT, computed / 2)
            self.needs_main |= interrupted and on_main and not waited
            if not waited:
                self._credit = max(0, self._credit - 1)
            elif self._credit:
                self._credit = self._span
            elif on_main:
                longer = min(8 * self._span, _MOST_QUICK_CALLS) if before else 0
                self._credit = self._span = max(_QUICK_CALLS, longer)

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
    """How often the main thread has gone to sleep, and for how many seconds it has waited for a core. Linux only."""
    if (file := _statistics_file(os.getpid())) is None:
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw, int(os.pread(file, 80, 0).split()[1]) / 1e9


@functools.cache
def _statistics_file(process: int) -> int | None:
    """It stays open, since opening it takes longer than a quick call does."""
    try:
        return os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    except OSError:
        return None
