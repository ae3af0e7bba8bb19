"""Calls to users' code that must not hold up sampling.

All threads are daemons: a call that hangs can be abandoned, and does not keep the process alive.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
_starting = threading.Lock()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:  # asyncio lets any task's SystemExit out of the loop, and all other calls would then hang.
            with contextlib.suppress(SystemExit):
                loop.run_forever()

    threading.Thread(target=run, name="rlkit-async", daemon=True).start()
    return loop


def failure(error: SystemExit | StopIteration) -> RuntimeError:
    """An ordinary error in the place of one that a call must not let out.

    Code that a model wrote may call ``exit()``, which would end the run as a success. An asyncio future cannot hold
    ``StopIteration``, and would never finish.
    """
    return RuntimeError(f"The call raised {error!r}.").with_traceback(error.__traceback__)


def run_async(awaitable: Awaitable[T]) -> Future[T]:
    """Await on the one event loop that all async envs, tools and rewards share."""

    async def wait() -> T:
        try:
            return await awaitable
        except SystemExit as error:
            raise failure(error) from None

    with _starting:
        loop = _loop()
    return asyncio.run_coroutine_threadsafe(wait(), loop)


def is_async(function: Callable[..., Any]) -> bool:
    """Whether ``function``, or the ``__call__`` of a callable object, is an ``async def``."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class Worker:
    """Runs plain functions in order on one thread of its own, and async ones on the shared loop."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] | None = None

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        call = functools.partial(function, *args, **kwargs)
        if is_async(function):

            async def start() -> Any:
                return await call()

            return run_async(start())
        if self._calls is None:
            self._calls = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=(self._calls,), name="rlkit-worker", daemon=True).start()
        future: Future[Any] = Future()
        self._calls.put((future, call))
        return future

    def close(self) -> None:
        """Let the thread end after the calls already submitted."""
        if self._calls is not None:
            self._calls.put(None)
            self._calls = None

    @staticmethod
    def _serve(calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]) -> None:
        for future, call in iter(calls.get, None):
            assert future is not None
            if future.set_running_or_notify_cancel():
                try:
                    result = call()
                    future.set_result(run_async(result).result() if inspect.isawaitable(result) else result)
                except (SystemExit, StopIteration) as error:
                    future.set_exception(failure(error))
                except BaseException as error:
                    future.set_exception(error)


def submit(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
    """Start one call, plain or async, in the background."""
    worker = Worker()
    try:
        return worker.submit(function, *args, **kwargs)
    finally:
        worker.close()
