"""One call of a user's function, and the clock that limits it."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import math
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from rlkit.background.watchdog import watch

T = TypeVar("T")
_current: contextvars.ContextVar[Call | None] = contextvars.ContextVar("call", default=None)


class Overdue(TimeoutError):
    """A call took longer than its limit."""


class Interrupted(BaseException):
    """Raised inside an overdue call. Not an ``Exception``, which many rewards catch and turn into a score of 0."""


def failure(error: BaseException) -> Exception:
    """An ordinary error in the place of one that a call must not let out.

    Code that a model wrote may call ``exit()``, which would end the run as a success. An asyncio future cannot hold
    ``StopIteration``, and would never finish.
    """
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    return RuntimeError(f"The call raised {error!r}.").with_traceback(error.__traceback__)


class Call(Future[Any]):
    """The result of ``function()``, or ``Overdue``. It can be cancelled until it has ended.

    Its clock starts when the function does. While it waits in a queue, the clock of the call that made it stands too.

    Attributes:
        context: The context variables that the function sees.
        interruptible: Whether it runs where a signal reaches it even while it holds the GIL.
        stop: Set by what runs it. Tries to end the function of a call that is over; returns whether to try again.
        await_with: Takes the call over if its plain function returns an awaitable.
    """

    def __init__(self, function: Callable[[], Any], timeout: float = math.inf) -> None:
        super().__init__()
        self.function, self.timeout, self.context = function, timeout, contextvars.copy_context()
        self.context.run(_current.set, self)
        self.stop: Callable[[], bool] = bool
        self.await_with: Callable[[Call], None] | None = None
        self.interruptible = self.started = self.returned = False
        self._parent, self._clock = _current.get(), threading.RLock()
        self._left, self._since, self._holds = timeout, 0.0, 1
        if self._parent is not None:
            self._parent.hold(1)
            self.add_done_callback(lambda _: self._leave_parent())

    def start(self, stop: Callable[[], bool], interruptible: bool = False) -> None:
        self.stop, self.interruptible = stop, interruptible
        if not self.started:
            self.started = True
            self.hold(-1)
            watch(self)

    def finish(self, result: Any = None, error: BaseException | None = None) -> None:
        """The function has returned or raised."""
        if self.await_with is not None and inspect.isawaitable(result):
            submit, self.await_with, self.function, self.stop = self.await_with, None, lambda: result, bool
            return submit(self)
        self.returned = True
        with contextlib.suppress(InvalidStateError):
            if error is not None:
                self.set_exception(failure(error))
            else:
                self.set_result(result)

    def is_over(self) -> bool:
        """Whether nobody waits for the function any more. If its time is up, this is what fails the call."""
        with self._clock:
            late = not self._holds and time.monotonic() - self._since > self._left
        if late:
            with contextlib.suppress(InvalidStateError):
                self.set_exception(Overdue(f"No result within {self.timeout:g} s."))
        return self.done()

    def extend(self, seconds: float) -> None:
        with self._clock:
            self._left += 0.0 if self._holds else seconds

    def hold(self, change: int) -> None:
        """Add or take away one reason for which the clock stands."""
        with self._clock:
            stood, now = self._holds > 0, time.monotonic()
            self._left -= 0.0 if stood else now - self._since
            self._since, self._holds = now, self._holds + change
            if self._parent is not None and stood != (self._holds > 0):
                self._parent.hold(change)

    def _leave_parent(self) -> None:
        with self._clock:
            parent, self._parent = self._parent, None
            if parent is not None and self._holds:
                parent.hold(-1)


@contextlib.contextmanager
def off_the_clock() -> Iterator[None]:
    """This time does not count for the call in hand: it waits for a place, or for work with a limit of its own."""
    call = _current.get() or Call(bool)
    call.hold(1)
    try:
        yield
    finally:
        call.hold(-1)


def gather(calls: Collection[Call], combine: Callable[[], T]) -> Future[T]:
    """The result of ``combine()`` once all the calls have ended. To cancel it cancels them."""
    whole: Future[T] = Future()
    left = list(range(len(calls) + 1))

    def ended(_: object) -> None:
        if left.pop() == 0 and not whole.cancelled():
            with contextlib.suppress(InvalidStateError):
                try:
                    whole.set_result(combine())
                except Exception as error:
                    whole.set_exception(error)

    whole.add_done_callback(lambda _: [call.cancel() for call in calls])
    for call in calls:
        call.add_done_callback(ended)
    ended(None)
    return whole
