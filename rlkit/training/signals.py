"""Turns SIGTERM and Ctrl-C into a stop at a point where the run can be saved."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

from rlkit import ranks


class StopSignal:
    """While ``listening``, the first signal is only noted, unless the work in hand may be dropped."""

    def __init__(self) -> None:
        self.received = 0
        self._at_once = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    @contextlib.contextmanager
    def droppable(self) -> Iterator[None]:
        """Work that a signal, now or earlier, ends with ``error``. Ranks can stop only together: before it."""
        self._at_once = ranks.count() == 1
        try:
            if number := max(ranks.gather(self.received)):
                self.received = number
                raise self.error()
            yield
        finally:
            self._at_once = False

    def error(self) -> BaseException:
        """What the signal would have done: a ``KeyboardInterrupt``, or an exit with the shell's code for it."""
        return KeyboardInterrupt() if self.received == signal.SIGINT else SystemExit(128 + self.received)

    def _handle(self, number: int, _: object) -> None:
        if self.received:  # A scheduler and torchrun may each send SIGTERM.
            return
        self.received = number
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if ranks.first():
            with contextlib.suppress(OSError):  # Not print, which may be the very call that was interrupted.
                os.write(2, b"\nStopping. Ctrl-C now would quit at once, without saving.\n")
        if self._at_once:
            raise self.error()
