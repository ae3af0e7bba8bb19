"""Where agents' threads meet the runner's: their requests, their keys, and their server."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import TYPE_CHECKING

from rlkit import background
from rlkit.process import allow_open_files

if TYPE_CHECKING:
    from rlkit.episodes.agents.handle import Endpoint
    from rlkit.episodes.endpoint import Server

_LONGEST_HOLD = 2.0
_QUIET = 0.01
"""Seconds without a request, and without work in this process, after which agents are taken to be waiting."""


class AgentHost:
    """One for each runner.

    Attributes:
        keys: The endpoints of the open episodes.
        roles: Every role that an agent has named.
        bell: Done once there is something to ``serve``.
    """

    def __init__(self) -> None:
        self.keys: dict[str, Endpoint] = {}
        self.roles: set[str] = set()
        self.bell: Future[None] = Future()
        self._jobs: deque[tuple[int, Callable[[], None]]] = deque()
        self._expected: set[int] = set()
        self._patience = 0.0
        self._all_back: Future[None] = Future()
        self._lock = threading.Lock()
        self._server: Server | None = None

    def url(self) -> str:
        """That of the server, which starts if it is not running."""
        with self._lock:
            if self._server is None:
                from rlkit.episodes.endpoint import Server

                allow_open_files()
                server = Server(self.keys.get)
                # The garbage collector may run on the server's own thread, for which close waits.
                self._server, self._unclosed = server, weakref.finalize(self, background.submit, server.close)
                self._unclosed.atexit = False
            return self._server.url

    def close(self) -> None:
        """Stop the server."""
        with self._lock:
            if self._server is not None:
                self._unclosed.detach()
                self._server.close()
                self._server = None

    def expect(self, episode: int, seconds: float) -> None:
        """This agent is about to ask for something. Those that are expected together pool their seconds."""
        self._expected.add(episode)
        self._patience += seconds

    def post(self, episode: int, job: Callable[[], None]) -> None:
        """From any thread: have the runner's thread do this."""
        self._jobs.append((episode, job))
        self._expected.discard(episode)
        for bell in (self.bell,) if self._expected else (self.bell, self._all_back):
            with contextlib.suppress(InvalidStateError):
                bell.set_result(None)

    def serve(self) -> None:
        """Do the posted jobs, in the order of their episodes."""
        if self._patience:
            self._hold()
        if self.bell.done():
            self.bell = Future()
            jobs = [self._jobs.popleft() for _ in range(len(self._jobs))]
            for _, job in sorted(jobs, key=lambda pair: pair[0]):
                job()

    def _hold(self) -> None:
        """Wait for the expected agents while they are busy, so that their requests are sampled as one batch.

        Sampling beside them would gain nothing: each torch call would have to win the GIL back from them.
        """
        until = time.monotonic() + min(self._patience, _LONGEST_HOLD)
        self._all_back = Future()
        while (missing := len(self._expected)) and (left := until - time.monotonic()) > 0:
            worked = time.process_time()
            background.wait([self._all_back], min(left, _QUIET))
            if len(self._expected) == missing and time.process_time() - worked < _QUIET / 10:
                break
        self._expected.clear()
        self._patience = 0.0
