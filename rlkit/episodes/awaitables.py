"""What a coroutine awaits while an ``EpisodeRunner`` drives it. The runner is its event loop; asyncio has no part."""

from __future__ import annotations

import math
import types
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any, NamedTuple

from rlkit.engines import Generation, Request


class Pending(NamedTuple):
    """Work in the background.

    Attributes:
        future: Its result.
        deadline: When it counts as hung, on the monotonic clock.
        patience: Seconds for which sampling waits for it, so that episodes which are ready together start together.
    """

    future: Future[Any]
    deadline: float
    patience: float


@types.coroutine
def generate(request: Request) -> Generator[Request, Generation, Generation]:
    """The answer of the runner's engine."""
    return (yield request)


@types.coroutine
def result_of(future: Future[Any], deadline: float = math.inf, patience: float = 0.0) -> Generator[Pending, Any, Any]:
    """The future's result, or ``Overdue`` after the deadline."""
    return future.result() if future.done() else (yield Pending(future, deadline, patience))
