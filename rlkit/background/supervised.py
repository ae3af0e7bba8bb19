"""A call that lasts a whole episode, and asks for things along the way."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from concurrent.futures import InvalidStateError

from rlkit.background import event_loop, traits
from rlkit.background.call import Call, Overdue
from rlkit.background.main_thread import leave_calls_to_main
from rlkit.background.threads import Lane


class Supervised(Call):
    """Its limit is on each stretch between two answers. It never runs on the main thread, which has to give them."""

    def begin(self) -> None:
        """Start on the shared event loop if the function awaits, and else on a thread of its own."""
        self.context.run(leave_calls_to_main, False)
        function = self.function
        if traits.is_async(function):
            if traits.ever_awaits(function):
                return event_loop.submit(self)
            self.function = functools.partial(asyncio.run, function())
        self.await_with = event_loop.submit
        with contextlib.closing(Lane()) as lane:
            lane.submit(self)

    def rewind(self) -> None:
        """Give it its whole time again. The clock must be standing."""
        with self._clock:
            self._left = self.timeout

    def stop_with(self, error: Exception) -> None:
        """End with this error, and have the function interrupted."""
        with contextlib.suppress(InvalidStateError):
            self.set_exception(error)

    def cancel(self) -> bool:
        """A cancelled call would be left to run to its end, and this one may have none."""
        self.stop_with(Overdue())
        return False
