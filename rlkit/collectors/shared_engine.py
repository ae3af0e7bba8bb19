"""One engine for two callers: the episodes that run ahead, and an evaluation."""

from __future__ import annotations

import contextlib
import time
from collections import deque

from rlkit.engines.engine import Engine, Finished, Generation, Request


class SharedEngine(Engine):
    """One caller's view of an engine. A step works for all callers, and returns only this one's requests.

    ``rest`` does nothing, since another caller may have requests open.

    Args:
        engine: Does the work. A view that follows its policy syncs it.
        answers: The same dict for all views. It holds what one has stepped to its end for another.
        lock: Held while the engine is used. A view that has to wait for it makes several steps each time.
    """

    def __init__(
        self,
        engine: Engine,
        answers: dict[Request, Generation],
        lock: contextlib.AbstractContextManager[None] | None = None,
    ) -> None:
        super().__init__(engine.policy)
        self.context_length = engine.context_length
        self._engine, self._answers, self._lock = engine, answers, lock or contextlib.nullcontext()
        self._seconds = 0.0 if lock is None else 0.1
        self._unsent: deque[Request] = deque()
        self._own: set[Request] = set()

    def abort(self, request: Request) -> None:
        if request in self._unsent:
            self._unsent.remove(request)
            return
        with self._lock:
            self._own.discard(request)
            if self._answers.pop(request, None) is None:
                self._engine.abort(request)

    def close(self) -> None:
        self._engine.close()

    def _add(self, request: Request) -> None:
        """Held back until ``step`` has synced: another caller's step would begin it on older weights."""
        self._unsent.append(request)

    def _step(self) -> Finished:
        with self._lock:
            while self._unsent:
                self._engine.add(self._unsent[0])
                self._own.add(self._unsent.popleft())
            until = time.monotonic() + self._seconds
            while self._own and self._own.isdisjoint(self._answers):
                self._answers.update(self._engine.step())
                if time.monotonic() >= until:
                    break
            finished = [request for request in self._answers if request in self._own]
            self._own.difference_update(finished)
            return [(request, self._answers.pop(request)) for request in finished]

    def _load_weights(self) -> None:
        with self._lock:
            self._engine.sync()
