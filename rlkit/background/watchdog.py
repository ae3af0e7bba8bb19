"""The thread that fails the calls whose time is up, and has their functions stopped."""

from __future__ import annotations

import faulthandler
import functools
import math
import os
import signal
import threading
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rlkit.background.call import Call

_TICK = 0.05
_FROZEN = 0.5
"""A tick that is later than this means that no other thread could run either."""
_LEAST_FREEZE = 60.0 + 2 * (os.cpu_count() or 1)
"""Processor seconds, to which all of torch's threads add."""


def watch(call: Call) -> None:
    _watchdog(os.getpid()).add(call)


class _Watchdog:
    """It polls, so that a call need not wake it.

    Off the main thread, nothing can interrupt code that holds the GIL, such as ``9**9**9``: no handler of a signal
    would run again, nor would this thread. For that case it keeps pushing back a timer of the kernel's, which prints
    each thread's stack and ends the process. The timer counts processor time, so a suspended process is safe.
    """

    def __init__(self) -> None:
        self._calls: dict[Call, None] = {}
        self._busy, self._lock, self._fuse = threading.Event(), threading.RLock(), 0.0
        self._has_fuse = (
            hasattr(signal, "SIGPROF")
            and signal.getsignal(signal.SIGPROF) == signal.SIG_DFL
            and not any(signal.getitimer(signal.ITIMER_PROF))  # A profiler's.
        )
        if self._has_fuse:
            faulthandler.register(signal.SIGPROF, 2, chain=True)
        threading.Thread(target=self._run, name="rlkit-watchdog", daemon=True).start()

    def add(self, call: Call) -> None:
        with self._lock:
            self._calls[call] = None
            if self._fuse < call.timeout and (self._fuse or not call.interruptible):
                self._set_fuse(call.timeout)
            if not self._busy.is_set():
                self._busy.set()

    def _run(self) -> None:
        while self._busy.wait():
            before = time.monotonic()
            time.sleep(_TICK)
            frozen = time.monotonic() - before - _FROZEN
            for call in list(self._calls):
                if frozen > 0 and not call.interruptible:
                    call.extend(frozen)
                if call.returned or (call.is_over() and not call.stop()):
                    del self._calls[call]
            with self._lock:
                at_risk = not all(call.interruptible for call in self._calls)
                self._set_fuse(max(call.timeout for call in self._calls) if at_risk else 0.0)
                if not self._calls:
                    self._busy.clear()

    def _set_fuse(self, timeout: float) -> None:
        if self._has_fuse and (timeout or self._fuse):
            self._fuse = timeout
            signal.setitimer(signal.ITIMER_PROF, min(timeout + _LEAST_FREEZE, 1e8) if 0 < timeout < math.inf else 0)


@functools.cache
def _watchdog(process: int) -> _Watchdog:
    """One for each process: a fork inherits no threads."""
    return _Watchdog()
