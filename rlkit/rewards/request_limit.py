"""How many requests a server gets at once."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator

from rlkit import background

_ANSWERS_TO_GROW = 100


class RequestLimit:
    """At most ``most``; fewer after the server has turned some away, and slowly more again.

    Attributes:
        answers: How many requests have been answered.
        unreachable: Whether the latest request found no server. It is forgotten once no request is left.
    """

    def __init__(self, most: int) -> None:
        self.most = self.limit = most
        self.answers, self.unreachable = 0, False
        self._places, self._owed, self._open = asyncio.Semaphore(most), 0, 0

    @contextlib.asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        """The wait for a place does not count towards the reward's time-out."""
        self._open += 1
        try:
            with background.off_the_clock():
                await self._places.acquire()
            try:
                yield
            finally:
                if self._owed:
                    self._owed -= 1
                else:
                    self._places.release()
        finally:
            self._open -= 1
            self.unreachable &= self._open > 0

    def answered(self) -> None:
        self.answers, self.unreachable = self.answers + 1, False
        if self.limit < self.most and self.answers % _ANSWERS_TO_GROW == 0:
            self.limit += 1
            self._places.release()

    def shrink(self) -> None:
        if self.limit > 1:
            self.limit, self._owed = self.limit - 1, self._owed + 1


_limits: weakref.WeakKeyDictionary[object, dict[tuple[str, int], RequestLimit]] = weakref.WeakKeyDictionary()


def request_limit(url: str, most: int) -> RequestLimit:
    """The one that all groups and judges on this event loop share for a server."""
    return _limits.setdefault(asyncio.get_running_loop(), {}).setdefault((url, most), RequestLimit(most))
