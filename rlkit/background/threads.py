"""Calls on a thread of their own."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import queue
import threading
from collections.abc import Callable
from typing import Any

from rlkit.background.call import Call, Interrupted


def interrupt(thread: threading.Thread) -> None:
    """Raise ``Interrupted`` at the thread's next line of Python. Left to spin, it would slow every other thread."""
    if thread.is_alive():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Interrupted))


class Lane:
    """Runs calls in order on one thread. A call that hangs keeps that thread, and the later ones get a new one."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Call | None] | None = None
        self._lock, self._closed = threading.RLock(), False

    def submit(self, call: Call) -> None:
        with self._lock:
            if self._calls is None:
                self._calls = queue.SimpleQueue()
                threading.Thread(target=self._serve, args=(self._calls,), name="rlkit-worker", daemon=True).start()
            self._calls.put(call)
            if self._closed:
                self.close()

    def close(self) -> None:
        """Let the thread end after the calls already submitted."""
        with self._lock:
            self._closed = True
            if self._calls is not None:
                self._calls.put(None)
                self._calls = None

    def _serve(self, calls: queue.SimpleQueue[Call | None]) -> None:
        with contextlib.suppress(Interrupted):
            while call := calls.get():
                if not call.done():
                    call.start(functools.partial(self._abandon, call, calls, threading.current_thread()))
                    try:
                        result = call.context.run(call.function)
                    except BaseException as error:
                        call.finish(error=error)
                    else:
                        call.finish(result)

    def _abandon(self, call: Call, calls: queue.SimpleQueue[Call | None], thread: threading.Thread) -> bool:
        with self._lock:
            waiting = []
            with contextlib.suppress(queue.Empty):
                while True:
                    waiting.append(calls.get_nowait())
            calls.put(None)
            if self._calls is calls:
                self._calls = None
            for later in filter(None, waiting):
                self.submit(later)
        if not call.cancelled() and not call.returned:
            interrupt(thread)
        return False


def submit(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Call:
    """Start a plain function on a new thread."""
    lane, call = Lane(), Call(functools.partial(function, *args, **kwargs))
    lane.close()
    lane.submit(call)
    return call
