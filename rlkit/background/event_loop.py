"""Async calls, on an event loop in the background."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import math
import os
import threading
import time
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

from rlkit.background.call import Call, Interrupted, failure
from rlkit.background.threads import interrupt

T = TypeVar("T")
_lock = threading.RLock()


class _Loop:
    def __init__(self) -> None:
        self.loop, self.lent = asyncio.new_event_loop(), False
        self.thread = threading.Thread(target=self._run, name="rlkit-async", daemon=True)
        self._unstarted: dict[Call, None] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self.thread.start()

    def submit(self, call: Call) -> None:
        self._unstarted[call] = None
        self.loop.call_soon_threadsafe(self._start, call)

    def _run(self) -> None:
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


@types.coroutine
def elsewhere(
    coroutine: Coroutine[Any, Any, T], submit: Callable[[Call], None], timeout: float
) -> Generator[Any, None, T]:
    """Await ``coroutine``, but have another thread run its code, from each ``await`` to the next."""
    resume: Callable[[], Any] = functools.partial(coroutine.send, None)
    try:
        while True:
            try:
                awaited = yield from _lend(resume, submit, timeout).__await__()
                if isinstance(awaited, StopIteration):
                    return awaited.value
                resume = functools.partial(coroutine.send, None)
                try:
                    yield awaited
                except Exception as error:
                    resume = functools.partial(coroutine.throw, error)
            except asyncio.CancelledError as error:
                if not getattr(coroutine, "cr_suspended", False):
                    raise
                resume = functools.partial(coroutine.throw, error)
    finally:
        coroutine.close()


async def _lend(resume: Callable[[], Any], submit: Callable[[Call], None], timeout: float) -> Any:
    """When the other thread is ready, stop the loop and let that thread act for it: asyncio is not thread-safe."""
    loop, task, context = asyncio.get_running_loop(), asyncio.current_task(), contextvars.copy_context()
    ready, ended = asyncio.Event(), threading.Event()
    turn: Future[None] = Future()

    def borrow() -> Any:
        loop.call_soon_threadsafe(ready.set)
        turn.result()
        own = asyncio._get_running_loop()
        asyncio._set_running_loop(loop)
        if per_thread := asyncio.current_task() is None and task is not None:  # From Python 3.14.
            asyncio._enter_task(loop, task)  # type: ignore[arg-type]
        try:
            return context.run(resume)
        except StopIteration as end:
            return end
        finally:
            if per_thread:
                asyncio._leave_task(loop, task)  # type: ignore[arg-type]
            asyncio._set_running_loop(own)

    call, users = Call(borrow, timeout), _loop("users", os.getpid())
    call.add_done_callback(lambda _: (ended.set(), loop.call_soon_threadsafe(ready.set)))
    submit(call)
    try:
        await ready.wait()
        users.lent = True
        turn.set_result(None)
        ended.wait()
    finally:
        users.lent = False
        turn.cancel()
        call.cancel()
    for variable, value in context.items():
        variable.set(value)
    return call.result()
