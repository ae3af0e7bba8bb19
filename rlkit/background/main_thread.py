"""Calls on the main thread: the only one that may use signals, and the only one that a signal can interrupt."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import math
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from typing import Any

from rlkit.background.call import Call, Interrupted
from rlkit.background.threads import Lane

_REPEAT_SECONDS = 1.0
_queue_for_main = contextvars.ContextVar("queue_for_main", default=False)


def is_main() -> bool:
    return hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()


def leave_calls_to_main(promise: bool = True) -> None:
    """Say that the main thread will ``wait`` for what this thread or task starts, so that calls can be left to it."""
    _queue_for_main.set(promise)


def main_is_at_hand() -> bool:
    return is_main() or _queue_for_main.get()


def submit(call: Call, stand_in: Lane) -> None:
    """Run the call now, or queue it for the main thread. Where that one is not at hand, ``stand_in`` runs it."""
    if is_main():
        _main.run(call)
    elif _queue_for_main.get():
        _main.queue.append((call, stand_in))
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            _main.bell.set_result(None)
    else:
        stand_in.submit(call)


def wait(futures: Collection[Future[Any]], timeout: float = math.inf) -> None:
    """Run the queued calls, and go on doing so until one of the futures is done or the time is up."""
    if _queue_for_main.get() and not is_main():
        concurrent.futures.wait(futures, min(timeout, 1e6), concurrent.futures.FIRST_COMPLETED)
        return
    until, _main.stopping = time.monotonic() + timeout, False
    while True:
        if _main.bell.done():
            _main.bell = Future()
        bell = _main.bell
        _main.serve()
        if (left := until - time.monotonic()) <= 0 or any(future.done() for future in futures):
            return
        concurrent.futures.wait([*futures, bell], min(left, 0.1), concurrent.futures.FIRST_COMPLETED)


def run_queued() -> None:
    """Between pieces of other work, such as a learner's passes, run the calls that episodes are waiting for.

    A run that is told to stop finishes its step first. These calls must not hold that up, so the signal ends them.
    """
    if not _main.queue or _main.stopping or not is_main():
        return
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {number: handler for number in stops if callable(handler := signal.getsignal(number))}

    def stop(number: Any, frame: Any) -> None:
        handlers[number](number, frame)
        _main.stopping = True
        if _main.running:
            raise Interrupted

    try:
        for number in handlers:
            signal.signal(number, stop)
        _main.serve()
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is stop:
                signal.signal(number, handler)


@contextlib.contextmanager
def _keeping_alarm() -> Iterator[None]:
    """An alarm that a call leaves set must not ring in other code, and the caller's own must still ring."""
    handler, start = signal.getsignal(signal.SIGALRM), time.monotonic()
    left, interval = signal.getitimer(signal.ITIMER_REAL)
    try:
        yield
    finally:
        if not left or left > time.monotonic() - start:
            signal.setitimer(signal.ITIMER_REAL, left and max(left - (time.monotonic() - start), 1e-3), interval)
        if callable(handler):  # Else the function may count on one that it sets only at its first call.
            signal.signal(signal.SIGALRM, handler)


@contextlib.contextmanager
def _outside_event_loop() -> Iterator[None]:
    """In a notebook, whose loop stands still meanwhile, a plain function may still call ``asyncio.run``."""
    loop = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)


class _MainThread:
    """The calls that wait for the main thread, and those that it is in: a reward may call others."""

    def __init__(self) -> None:
        self.queue: deque[tuple[Call, Lane]] = deque()
        self.bell: Future[None] = Future()
        self.running: list[Call] = []
        self.stopping = False
        self._interrupted = -math.inf

    def serve(self) -> None:
        for _ in range(len(self.queue)):
            if self.stopping or not self.queue:
                return
            call, stand_in = self.queue.popleft()
            if is_main():
                self.run(call)
            else:
                stand_in.submit(call)

    def run(self, call: Call) -> None:
        if call.done():
            return
        depth = len(self.running)
        with self._timer(call.timeout), _keeping_alarm(), _outside_event_loop():
            try:
                try:
                    self.running.append(call)
                    call.start(self._wake, interruptible=True)
                    result = call.context.run(call.function)
                finally:
                    del self.running[depth:]
            except BaseException as error:
                del self.running[depth:]
                call.finish(error=error)
                code = error.code if isinstance(error, SystemExit) else None
                if isinstance(error, KeyboardInterrupt) or code in (128 + signal.SIGHUP, 128 + signal.SIGTERM):
                    raise  # From a signal's handler: the run is being stopped. A model may write exit(255).
            else:
                call.finish(result)

    @contextlib.contextmanager
    def _timer(self, seconds: float) -> Iterator[None]:
        """The watchdog's signal reaches code that waits, and the timer's reaches code that holds the GIL.

        SIGALRM is left to users' code.
        """
        handlers = {number: signal.signal(number, self._interrupt) for number in (signal.SIGURG, signal.SIGVTALRM)}
        timer = signal.setitimer(signal.ITIMER_VIRTUAL, min(max(seconds, 1e-3), 1e8), _REPEAT_SECONDS / 10)
        self._interrupted = -math.inf
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
            for number, handler in handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _interrupt(self, *_: object) -> None:
        """Raises again each second, since code may swallow the first."""
        if time.monotonic() > self._interrupted + _REPEAT_SECONDS and any(call.is_over() for call in self.running):
            self._interrupted = time.monotonic()
            raise Interrupted

    @staticmethod
    def _wake() -> bool:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)  # Ignored if it comes too late.
        return True


def _reset() -> None:
    global _main
    _main = _MainThread()


_main = _MainThread()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset)
