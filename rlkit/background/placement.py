"""Where users' code runs. The rules are the same in step, async, in evaluation and on Ray.

Code runs on the main thread, one call at a time. There it may use signals and global state, and a time limit or Ctrl-C
ends it even in ``9**9**9``. The exceptions are for code that waits, so that the waits overlap:

- An ``async def`` that awaits runs on the shared event loop.
- What is marked ``threadsafe`` runs on a thread.
- So does an env's method or a tool that has been seen to wait, unless it uses signals.

An env's method or a tool that evaluates text stays on the main thread, unless it is marked. An episode that holds an
object which is tied to a thread stays on that thread.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
import inspect
import math
import os
from typing import Any, Literal, TypeVar

from rlkit.background import event_loop, main_thread, traits
from rlkit.background.call import Call
from rlkit.background.habits import habits
from rlkit.background.threads import Lane
from rlkit.background.traits import Function

F = TypeVar("F", bound=Function)
Place = Literal["main", "thread", "loop"]

_episode: contextvars.ContextVar[Worker | None] = contextvars.ContextVar("episode", default=None)


def threadsafe(function: F) -> F:
    """Mark a reward, a tool or an env's class as safe to run in threads, beside sampling and beside itself."""
    function.threadsafe = True  # type: ignore[attr-defined]
    return function


class Worker:
    """Makes the calls of one episode. The caller must wait for them with ``wait``, if it ``serves`` the main thread."""

    def __init__(self, place: Place = "main", serves: bool = True) -> None:
        self._lane, self._place, self._serves = Lane(), place, serves

    def submit(self, function: Function, /, *args: Any, timeout: float = math.inf) -> Call:
        """Start ``function(*args)``, plain or async."""
        place, bound = _usual_place(function), functools.partial(function, *args)
        at_hand = self._serves and main_thread.main_is_at_hand()
        if not traits.is_async(function):
            seen = habits(function)
            place, bound = "thread" if seen.waits else place, functools.partial(seen.observe, bound)
        if place != "main" and at_hand and not traits.is_threadsafe(function) and traits.evaluates_text(function):
            place = "main"
        if place != self._place and not traits.is_tied_to_a_thread(function):
            self._place = place
        call = Call(bound, timeout)
        call.context.run(_episode.set, self)
        call.context.run(main_thread.leave_calls_to_main, at_hand)
        return _start(call, self._place, self._lane)

    def close(self) -> None:
        """Let the episode's thread end after the calls already submitted."""
        self._lane.close()


def call_tool(function: Function, timeout: float) -> Call:
    """Start a call from within an env's async method. Several may run at once."""
    episode = _episode.get()
    if episode is not None and episode._place != "loop":
        return copy.copy(episode).submit(function, timeout=timeout)
    with contextlib.closing(Worker("loop") if episode else Worker(serves=False)) as worker:
        return worker.submit(function, timeout=timeout)


def call_reward(function: Function, timeout: float) -> Call:
    """Start a reward. One that is plain and not marked never runs beside itself, however long it waits."""
    call, place = Call(function, timeout), _usual_place(function)
    if place != "main":
        with contextlib.closing(Lane()) as lane:
            return _start(call, place, lane)
    return _start(call, place, _in_order(os.getpid()))


@functools.cache
def _in_order(process: int) -> Lane:
    """Stands in for the main thread, for rewards, in a program that collects on another."""
    return Lane()


def _usual_place(function: Function) -> Place:
    if not traits.is_async(function):
        return "thread" if traits.is_threadsafe(function) else "main"
    beside = traits.ever_awaits(function) or traits.is_threadsafe(function) or not main_thread.main_is_at_hand()
    return "loop" if beside else "main"


def _start(call: Call, place: Place, lane: Lane) -> Call:
    function = call.function
    submit = lane.submit if place == "thread" else functools.partial(main_thread.submit, stand_in=lane)

    async def on_the_loop() -> Any:
        result = function()
        if place != "loop":
            return await event_loop.elsewhere(result, submit, call.timeout)
        return await result if inspect.isawaitable(result) else result

    is_async = traits.is_async(function)
    if place == "loop" or (is_async and traits.ever_awaits(function)):
        call.function = on_the_loop
        event_loop.submit(call)
    else:
        call.function = functools.partial(event_loop.without_awaiting, function) if is_async else function
        call.await_with = event_loop.submit
        submit(call)
    return call
