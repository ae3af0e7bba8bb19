"""Which steps to keep when there is no room for all."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def spread(items: Sequence[T]) -> Iterator[T]:
    """Every item once: the last, the first, then the middle of each gap, so that any prefix covers the whole run."""
    yield from items[-1:]
    yield from items[:-1][:1]
    gaps = deque([(0, len(items) - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            middle = (low + high) // 2
            yield items[middle]
            gaps += [(low, middle), (middle, high)]
