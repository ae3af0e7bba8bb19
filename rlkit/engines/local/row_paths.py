"""The running rows as ``Paths``, for one decoding step."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlkit.engines.local.slots import Slots
from rlkit.models.forward.cache_shape import Name
from rlkit.models.forward.paths import Path, Results, Work, joined

_GATHERED_TOKENS = 2**16
"""A path is given a copy of its rows' past, of at most so many tokens unless one row has more."""


class RowPaths(NamedTuple):
    """A row's past is its prefix and its tail.

    Attributes:
        width: No row has more tokens before its new one.
        rows: The decoding step's ``Inputs.rows``.
        cells: The length of a line in its grid.
        table: Its ``Inputs.page_table``.
        copies: The decoding step's ``Copies``.
    """

    prefixes: Slots[Any]
    tails: Slots[Any]
    width: int
    rows: Tensor
    cells: int
    table: Tensor
    copies: tuple[Tensor, Tensor] | None

    @property
    def positions(self) -> Tensor:
        return self.rows[1, self.copies[0]] if self.copies else self.rows[1]

    def map(self, work: Work) -> Results:
        results, numbers = [], torch.arange(self.rows.shape[1], device=self.rows.device)
        originals, kinds = self.copies or (numbers, numbers)
        for rows in numbers[:, None].split(max(1, _GATHERED_TOKENS // self.width)):
            access = functools.partial(self._read, rows), functools.partial(self._keep, rows)
            results.append(work(Path(kinds[rows], self.rows[1, rows], self.width, *access)))
        return [None if x is None else x.index_select(1, originals) for x in joined(results)]

    def _read(self, rows: Tensor, name: Name, positions: Tensor) -> Tensor:
        position, place, cell = self.rows[1:4, rows]
        starts, positions = position - place, positions.clamp(min=0)
        slots, places = self._in_tails(rows, torch.minimum((positions - starts).clamp(min=0), place))
        own = self.tails.named[name][slots, :, places]
        shared = self.prefixes.named[name][cell // self.cells, :, positions * (positions < starts)]
        return torch.where((positions < starts)[:, :, None, None], shared, own).transpose(1, 2)

    def _keep(self, rows: Tensor, name: Name, x: Tensor) -> None:
        store, (slots, places) = self.tails.named[name], self._in_tails(rows, self.rows[2, rows])
        store[slots, :, places] = x.transpose(1, 2).to(store.dtype)

    def _in_tails(self, rows: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        size = self.tails.capacity[1]
        return self.table[rows, places // size], places % size
