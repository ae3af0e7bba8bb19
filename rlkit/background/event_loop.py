"""Async calls, on an event loop in the background."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import math
import os
import selectors
import threading
import time
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

from rlkit.background.call import Call, Interrupted, failure, off_the_clock
from rlkit.background.threads import interrupt

T = TypeVar("T")
_lock = threading.RLock()


class _Selector(selectors.DefaultSelector):
    """Gives up ``turn`` while the loop waits for events."""

    def __init__(self, turn: threading.RLock) -> None:
        super().__init__()
        self._turn = turn

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self._turn.release()
        try:
            return super().select(timeout)
        finally:
            self._turn.acquire()


class _CountingLoop(asyncio.SelectorEventLoop):
    """Counts its callbacks, so that a thread which has acted for it knows whether to wake it."""

    scheduled = 0

    def call_soon(self, *args: Any, **kwargs: Any) -> asyncio.Handle:  # type: ignore[override]
        self.scheduled += 1
        return super().call_soon(*args, **kwargs)

    def call_at(self, *args: Any, **kwargs: Any) -> asyncio.TimerHandle:  # type: ignore[override]
        self.scheduled += 1
        return super().call_at(*args, **kwargs)


class _Loop:
    """An event loop on a thread. Whichever thread holds ``turn`` may act for it."""

    def __init__(self) -> None:
        self.turn, self.lent = threading.RLock(), False
        self.loop = _CountingLoop(_Selector(self.turn))
        self.thread = threading.Thread(target=self._run, name="rlkit-async", daemon=True)
        self._unstarted: dict[Call, None] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self.thread.start()

    def submit(self, call: Call) -> None:
        self._unstarted[call] = None
        self.loop.call_soon_threadsafe(self._start, call)

    def _run(self) -> None:
        self.turn.acquire()
        while True:  # asyncio lets any task's SystemExit out of the loop, and all other calls would then hang.
            with contextlib.suppress(SystemExit, Interrupted):
                self.loop.run_forever()

    def _start(self, call: Call) -> None:
        task = self.loop.create_task(self._await(call), context=call.context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        call.add_done_callback(lambda _: call.returned or self.loop.call_soon_threadsafe(task.cancel))

    async def _await(self, call: Call) -> None:
        if self._unstarted.pop(call, True) or call.done():  # A new loop has taken it, or it was cancelled.
            return
        call.start(_Probe(self, min(max(call.timeout, 1.0), 30.0)))
        try:
            result = await call.function()
        except GeneratorExit:
            raise
        except BaseException as error:
            call.finish(error=error)
        else:
            call.finish(result)

    def retire(self) -> None:
        """Leave this loop to the call that blocks it. The calls that have not started go to a new one."""
        with _lock:
            if _loops.get(("users", os.getpid())) is self:
                del _loops["users", os.getpid()]
                for call in list(self._unstarted):
                    if not self._unstarted.pop(call, True):
                        submit(call)
        interrupt(self.thread)


class _Probe:
    """For a call that is over and has not returned: retires the loop if it stays blocked for ``patience`` seconds."""

    def __init__(self, loop: _Loop, patience: float) -> None:
        self._loop, self._patience, self._asked, self._answers = loop, patience, math.inf, list[bool]()

    def __call__(self) -> bool:
        if self._asked == math.inf or self._loop.lent:
            self._asked = time.monotonic()
            self._loop.loop.call_soon_threadsafe(self._answers.append, True)
        elif not self._answers and time.monotonic() > self._asked + self._patience:
            self._loop.retire()
            return False
        return not self._answers


_loops: dict[tuple[str, int], _Loop] = {}


def _loop(name: str, process: int) -> _Loop:
    with _lock:
        if (name, process) not in _loops:
            _loops[name, process] = _Loop()
        return _loops[name, process]


def run_async(awaitable: Awaitable[T]) -> Future[T]:
    """Await on the loop for rlkit's own connections, which users' code cannot block."""

    async def wait() -> T:
        try:
            return await awaitable
        except SystemExit as error:
            raise failure(error) from None

    return asyncio.run_coroutine_threadsafe(wait(), _loop("own", os.getpid()).loop)


def submit(call: Call) -> None:
    """Await the call's function on the one loop that all async envs, tools and rewards share."""
    with _lock:
        _loop("users", os.getpid()).submit(call)


def without_awaiting(function: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run an ``async def`` that has no ``await`` on this thread."""
    return _borrowing(lambda: function().send(None)).value


@types.coroutine
def elsewhere(
    coroutine: Coroutine[Any, Any, T], submit: Callable[[Call], None], timeout: float
) -> Generator[Any, None, T]:
    """Await ``coroutine``, but have another thread run its code, from each ``await`` to the next."""
    task, context = asyncio.current_task(), contextvars.copy_context()
    resume = start = functools.partial(context.run, coroutine.send, None)
    with contextlib.closing(coroutine):
        while True:
            submit(call := Call(functools.partial(_borrowing, resume, task), timeout))
            try:
                awaited = yield from asyncio.wrap_future(call).__await__()
                if isinstance(awaited, StopIteration):
                    return awaited.value
                resume = start
                yield from (awaited.__await__() if asyncio.isfuture(awaited) else [None])
            except (Exception, asyncio.CancelledError) as error:
                if not getattr(coroutine, "cr_suspended", False):
                    raise
                resume = functools.partial(context.run, coroutine.throw, error)


def _borrowing(resume: Callable[[], Any], task: asyncio.Task[Any] | None = None) -> Any:
    """Resume a coroutine on this thread, while the loop's own is held back: asyncio is not thread-safe.

    Returns what the coroutine awaits, or its ``StopIteration``.
    """
    users = _loop("users", os.getpid())
    while not users.turn.acquire(blocking=False):
        with off_the_clock():
            if users.turn.acquire(timeout=0.1):
                break
        users = _loop("users", os.getpid())
    own, scheduled = asyncio._get_running_loop(), users.loop.scheduled
    try:
        users.lent = True
        asyncio._set_running_loop(users.loop)
        if task is not None:
            asyncio._enter_task(users.loop, task)
        if asyncio.isfuture(awaited := resume()):
            awaited._asyncio_future_blocking = False  # As a task does on taking it.
        return awaited
    except StopIteration as end:
        return end
    finally:
        if task is not None:
            asyncio._leave_task(users.loop, task)
        asyncio._set_running_loop(own)
        users.lent = False
        users.turn.release()
        if users.loop.scheduled != scheduled:
            users.loop.call_soon_threadsafe(bool)
