"""The keys and values that each running row has for itself, in pages, and attention over them."""

from __future__ import annotations

import functools
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from rlkit.engines.local.slots import SlotAttention, Slots, moves
from rlkit.models.forward.attention import Layer
from rlkit.models.forward.cache_shape import CacheShape, Name


class _HasTail(Protocol):
    @property
    def tail(self) -> int:
        """How many tokens are stored."""


Row = TypeVar("Row", bound=_HasTail)


class Tails(Generic[Row]):
    """Each row has one or more pages, which are the slots of ``pages``. A slot's owner is a row and a page number."""

    def __init__(self, shape: CacheShape, dtype: torch.dtype, device: torch.device) -> None:
        self.pages: Slots[tuple[Row, int]] = Slots(shape, dtype, device)
        self.owners: list[Row] = []
        self._counts: dict[Row, int] = {}

    @property
    def page_size(self) -> int:
        return self.pages.capacity[1]

    @property
    def nbytes(self) -> int:
        return self.pages.nbytes

    def resize(self, count: int, page_size: int) -> None:
        if (count, page_size) != self.pages.capacity:
            contents = {row: self.content(row) for row in self.owners}
            self.keep([False] * len(self.owners))
            self.pages.resize(count, page_size)
            for row in list(contents):
                self.append(row, contents.pop(row))

    def append(self, row: Row, content: Tensor) -> None:
        parts = content.split(self.page_size)
        for number, part in enumerate(parts):
            self.pages.append((row, number), part)
        self.owners.append(row)
        self._counts[row] = len(parts)

    def has_room(self, row: Row, length: int) -> bool:
        return self._counts[row] * self.page_size >= length

    def grow(self, row: Row, length: int) -> None:
        """Give ``row`` the pages for so many tokens."""
        while not self.has_room(row, length):
            self.pages.owners.append((row, self._counts[row]))
            self._counts[row] += 1

    def content(self, row: Row) -> Tensor:
        """A copy of a row's tokens, as ``append`` takes them."""
        slots, size = self._slots(row), self.page_size
        parts = [self.pages.content(slot, min(max(row.tail - n * size, 0), size)) for n, slot in enumerate(slots)]
        return torch.cat(parts) if parts[1:] else parts[0]

    def part(self, row: Row, name: Name) -> Tensor:
        """``[heads, tokens, size]``, one tensor of a row's content."""
        return torch.cat([self.pages.named[name][slot] for slot in self._slots(row)], 1)[:, : row.tail]

    def _slots(self, row: Row) -> list[int]:
        slots = {number: slot for slot, (owner, number) in enumerate(self.pages.owners) if owner is row}
        return [slots[number] for number in range(len(slots))]

    def keep(self, wanted: list[bool]) -> None:
        """Free the other rows. The last rows take their places, as in ``Slots.keep``."""
        self._counts = {row: self._counts[row] for row, stays in zip(self.owners, wanted, strict=True) if stays}
        longest = max((row.tail for row in self._counts), default=0)
        self.pages.keep([row in self._counts for row, _ in self.pages.owners], longest)
        for hole, last in moves(wanted):
            self.owners[hole] = self.owners[last]
        del self.owners[sum(wanted) :]

    def layout(self, rows: int, longest: int, every_page: bool) -> tuple[Tensor, Tensor]:
        """Where the pages are. Rows past the real ones get a free page each.

        Args:
            rows: How many the step has.
            longest: No row has more tokens.
            every_page: List the free pages too, so that the shapes stay the same as rows grow.

        Returns:
            ``[rows, pages of a row]``, the slots of each row; 0 where it has no more.
            ``[2, slots]``, each slot's row, and the place of its first token in that row's tail. It has no columns
            where each row has only the slot of its own number.
        """
        used, size = self.pages.owners, self.page_size
        if longest <= size and all(owner is row for (owner, _), row in zip(used, self.owners, strict=True)):
            return torch.arange(rows)[:, None], torch.zeros(2, 0, dtype=torch.int64)
        numbers = {row: number for number, row in enumerate(self.owners)}
        pairs = [(numbers[row], page) for row, page in used] + [(extra, 0) for extra in range(len(numbers), rows)]
        owners, pages = np.array(pairs).T
        table = np.zeros((rows, -(-longest // size)), np.int64)
        table[owners, pages] = np.arange(len(pairs))
        slots = np.tile(np.array([[0], [longest]]), self.pages.capacity[0] if every_page else len(pairs))
        slots[:, : len(pairs)] = owners, pages * size
        return torch.from_numpy(table), torch.from_numpy(slots)


class TailAttention:
    """Each row's attention to its tail, for one decoding step. Each page is attended to apart, and then merged.

    Args:
        pages: The store.
        width: No tail is longer, with its new token.
        table: The first part of ``Tails.layout``.
        slots: The second.
        positions: ``[rows]``, of the new tokens.
        places: ``[rows]``, their places in the tails.

    Attributes:
        written: ``[rows]``, the slot of each new token, and its place there.
    """

    def __init__(
        self, pages: Slots[Any], width: int, table: Tensor, slots: Tensor, positions: Tensor, places: Tensor
    ) -> None:
        self._table, size = table, pages.capacity[1]
        self.written = table.gather(1, places[:, None] // size)[:, 0], places % size
        self._owners = slots[0] if slots.shape[1] else None
        attention = functools.partial(SlotAttention, pages, min(width, size))
        if self._owners is None:
            self._attention = attention(places + 1, positions - places, positions[:, None])
            return
        self._unused = torch.arange(table.shape[1], device=table.device) * size > places[:, None]
        positions, left = positions[self._owners], places[self._owners] - slots[1]
        self._attention = attention((left + 1).clamp(0, size), positions - left, positions[:, None])

    def __call__(self, q: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
        """As ``SlotAttention``, with a row for each slot."""
        if self._owners is None:
            return self._attention(q, layer)
        out, lse = (x[self._table] for x in self._attention(q.index_select(0, self._owners), layer))
        lse = lse.masked_fill_(self._unused[:, :, None, None], -torch.inf)
        return (out * lse.softmax(1).unsqueeze(-1)).sum(1).to(out.dtype), lse.logsumexp(1)
