"""Turns SIGTERM, SIGHUP and Ctrl-C into a stop at a point where the run can be saved."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from rlkit.distributed import ranks

_replaced: dict[int, Any] = {}
"""The handler that each signal had before a ``StopSignal`` took it."""


class StopSignal:
    """While ``listening``, the first signal is only noted, unless the work in hand may be dropped."""

    def __init__(self) -> None:
        self.received = 0
        self._at_once = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        numbers = []
        if threading.current_thread() is threading.main_thread():
            _restore_after_forks()
            numbers = [signal.SIGINT, signal.SIGTERM]
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup, which asks for the run to go on.
                numbers.append(signal.SIGHUP)
        before = {int(number): signal.signal(number, self._handle) or signal.SIG_DFL for number in numbers}
        outermost = before.keys() - _replaced.keys()
        _replaced.update({number: before[number] for number in outermost})
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
            for number in outermost:
                _replaced.pop(number, None)

    @contextlib.contextmanager
    def droppable(self) -> Iterator[None]:
        """Work that a signal, now or earlier, ends with ``error``. Ranks can stop only together: before it."""
        self._at_once = ranks.count() == 1
        try:
            if number := max(ranks.gather(self.received)):
                self.received = number
                raise self.error()
            yield
            if self._at_once and self.received:  # A bare ``except`` has swallowed it, and perhaps scored it as 0.
                raise self.error()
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


@functools.cache
def _restore_after_forks() -> None:
    """A forked child, such as a reward's worker, gets the earlier handlers, so that ``terminate()`` ends it.

    The signals are held back during the fork: one that came before the child had its handlers would be lost.
    """
    forking = threading.local()

    def before() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_replaced))

    def after() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def in_child() -> None:
        while _replaced:
            signal.signal(*_replaced.popitem())
        after()

    os.register_at_fork(before=before, after_in_parent=after, after_in_child=in_child)
