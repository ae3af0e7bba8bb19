"""A time limit on a call that runs on the main thread."""

from __future__ import annotations

import functools
import math
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_REPEAT_SECONDS = 1.0


class Interrupted(BaseException):
    """Not an ``Exception``, which many reward functions catch and turn into a score of 0."""


def can_interrupt() -> bool:
    return hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()


def call_within(seconds: float, function: Callable[[], T]) -> T:
    """Raises ``Interrupted`` in ``function`` when its time is up, and each second after: it may swallow the first.

    The timer reaches code that holds the GIL. The watcher reaches code that took the timer for its own time-outs.
    """
    active, interrupted = False, False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        if active:
            interrupted = True
            raise Interrupted

    watcher, started = _watcher(os.getpid()), time.monotonic()
    handlers = {number: signal.signal(number, interrupt) for number in (signal.SIGALRM, signal.SIGVTALRM)}
    outer_deadline = watcher.watch(started + seconds)
    left, interval = signal.setitimer(signal.ITIMER_REAL, seconds, _REPEAT_SECONDS)
    try:
        active = True
        result = function()
    finally:
        active = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        watcher.watch(outer_deadline)
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if left:
            signal.setitimer(signal.ITIMER_REAL, max(left - (time.monotonic() - started), 1e-3), interval)
    if interrupted:
        raise Interrupted
    return result


class _Watcher:
    """A thread that signals its maker while a deadline is past. It polls, so that a call need not wake it."""

    def __init__(self) -> None:
        self._deadline, self._lock = math.inf, threading.Lock()
        threading.Thread(target=self._run, args=(threading.get_ident(),), name="rlkit-watcher", daemon=True).start()

    def watch(self, deadline: float) -> float:
        """Returns the deadline that this one replaces, for which no more signals are sent."""
        with self._lock:
            before, self._deadline = self._deadline, deadline
        return before

    def _run(self, thread: int) -> None:
        while True:
            time.sleep(_REPEAT_SECONDS)
            with self._lock:
                if time.monotonic() > self._deadline:
                    signal.pthread_kill(thread, signal.SIGVTALRM)


@functools.cache
def _watcher(process: int) -> _Watcher:
    """One for each process: a fork inherits no threads."""
    return _Watcher()
