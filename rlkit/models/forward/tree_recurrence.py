"""Convolutions and scans over a prefix tree. A branch starts from the state that its parent left."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rlkit.models.forward import recurrent_operations as operations
from rlkit.models.forward.cache_shape import Name
from rlkit.models.forward.recurrence import Convolution, Scan, State
from rlkit.models.forward.tree import Ids, PrefixTree

_WORTH_A_STATE = 16
"""A shared stretch with fewer tokens is scanned again by each branch, which costs less than a wave of its own."""


class _Segment(NamedTuple):
    """Tokens ``start`` to ``stop`` of the paths of some rows, which follow the state ``parent`` of the wave before."""

    rows: Ids
    start: int
    stop: int
    parent: int


class _Wave(NamedTuple):
    """A batch of ``stretches``, padded to ``length``. ``ends`` pairs the rows that end here with a stretch."""

    stretches: int
    length: int
    parents: Tensor | None
    ends: list[tuple[int, int]]


class _Plan(NamedTuple):
    """``tokens`` are the queries in all the waves' places, ``real`` is 0 for padding, and ``places`` leads back."""

    waves: list[_Wave]
    tokens: Tensor
    real: Tensor
    places: Tensor


class TreeRecurrence:
    """A ``Recurrence`` over ``tree.queries``.

    Args:
        tree: Its known tokens are not read.
        starts: For each sequence, the state after its known tokens; ``None`` if it has none.
        keeps_ends: Whether ``take_ends`` will be called.
    """

    def __init__(self, tree: PrefixTree, starts: Sequence[State | None] = (), keeps_ends: bool = False) -> None:
        self.tree, self._keeps_ends = tree, keeps_ends
        starts = starts or [None] * len(tree.runs)
        numbers = {key: number for number, key in enumerate(dict.fromkeys(map(id, starts)))}
        self._starts = list({id(start): start for start in starts}.values())
        self._start_of = np.array([numbers[id(start)] for start in starts])
        self._ends: list[State] | None = [{} for _ in starts] if keeps_ends else None
        self._plans: dict[int, _Plan] = {}
        self._windows: dict[int, tuple[Tensor, Tensor, Tensor, Tensor]] = {}

    def __call__(self, name: Name, work: Convolution | Scan) -> Tensor:
        self.device = work[0].device
        return self._convolve(name, work) if isinstance(work, Convolution) else self._scan(name, work)

    def take_ends(self) -> list[State | None]:
        """The state after each sequence. They are not kept: with activation checkpointing, their graph points here."""
        assert self._ends is not None
        ends, self._ends = self._ends, None
        return [
            (end if length else self._starts[start]) or None
            for end, length, start in zip(ends, self._lengths, self._start_of, strict=True)
        ]

    @functools.cached_property
    def _lengths(self) -> Ids:
        return np.array([run.length - self.tree.known[run.row] for run in sorted(self.tree.runs)])

    @functools.cached_property
    def _paths(self) -> Ids:
        """``[sequences, longest + 1]``: the queries that each sequence has after its known tokens, and then -1."""
        paths = np.full((len(self._lengths), self._lengths.max() + 1), -1)
        for path, nodes, known, length in zip(paths, self.tree.index, self.tree.known, self._lengths, strict=True):
            path[:length] = self.tree.queries.searchsorted(nodes[known : known + length])
        return paths

    def _start(self, name: Name, shape: Sequence[int]) -> Tensor:
        return torch.stack([start[name] if start else torch.zeros(shape, device=self.device) for start in self._starts])

    def _tensor(self, array: ArrayLike) -> Tensor:
        return torch.as_tensor(array).to(self.device)

    def _convolve(self, name: Name, work: Convolution) -> Tensor:
        """The queries go through as one sequence. That is wrong for the first few of each run, which go again."""
        width, channels = work.shape
        if width not in self._windows:
            self._windows[width] = self._plan_windows(width)
        firsts, needed, windows, lasts = self._windows[width]
        earlier = self._start(name, work.shape.state).flatten(0, 1)
        table = torch.cat([earlier, work.x.index_select(0, needed).float()])
        if self._keeps_ends:
            ends = table.index_select(0, lasts).view(len(self._paths), width - 1, channels)
            for state, end in zip(self._ends or (), ends.unbind(), strict=False):
                state[name] = end.clone()
        again = operations.convolve(work._replace(x=table.index_select(0, windows).to(work.x.dtype)))
        return operations.convolve(work).index_copy_(0, firsts, again[width - 1 :: width])

    def _plan_windows(self, width: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Those first queries, and a table's rows for their windows and for each sequence's last inputs.

        The table is the starts' inputs, followed by the queries that are the second result.
        """
        pairs = [
            (run.row, position - self.tree.known[run.row])
            for run in self.tree.runs
            for position in range(run.known, min(run.known + width - 1, run.length))
        ]
        rows, offsets = np.array([*pairs, *enumerate(self._lengths - 1)]).T[:, :, None]
        offsets = offsets + np.arange(1 - width, 1)
        queries = self._paths[rows, offsets.clip(0)].clip(0)
        needed = np.unique(queries)
        in_start = (self._start_of[rows] + 1) * (width - 1) + offsets
        table = np.where(offsets < 0, in_start, len(self._starts) * (width - 1) + needed.searchsorted(queries))
        windows, lasts = table[: len(pairs)].flatten(), table[len(pairs) :, 1:].flatten()
        return self._tensor(queries[: len(pairs), -1]), *map(self._tensor, (needed, windows, lasts))  # type: ignore[return-value]

    def _scan(self, name: Name, work: Scan) -> Tensor:
        stock = operations.takes_stock(work) or work.shape.decays > 1
        if (limit := self._paths.shape[1] if stock else operations.CHUNK) not in self._plans:
            self._plans[limit] = self._plan(limit)
        waves, tokens, real, places = self._plans[limit]
        work = work.take(tokens)
        work = work._replace(
            g=work.g * real[:, None, None], beta=work.beta * real[:, None]
        )  # So padding writes nothing.
        parts = zip(*(x.split([wave.stretches * wave.length for wave in waves]) for x in work.tensors), strict=True)
        state, outputs = self._start(name, work.shape.state) if any(self._starts) else None, []
        for wave, part in zip(waves, parts, strict=True):
            if state is not None and wave.parents is not None:
                state = (
                    state.index_select(0, wave.parents) if len(state) > 1 else state.expand(wave.stretches, -1, -1, -1)
                )
            q, k, v, g, beta = (x.unflatten(0, (wave.stretches, -1)) for x in part)
            if stock:
                out, state = work.stock(q, k, v, g, beta, state)
            else:
                chunk = work._replace(q=q, k=k, v=v, g=g, beta=beta)
                out, state = operations.scan_chunk(chunk, state, self._keeps_ends or wave is not waves[-1])
            outputs.append(out.flatten(0, 1))
            if self._ends is not None and state is not None:
                for row, stretch in wave.ends:
                    self._ends[row][name] = state[stretch].clone(memory_format=torch.contiguous_format)
        return torch.cat(outputs).index_select(0, places).to(work.v.dtype)

    def _plan(self, limit: int) -> _Plan:
        """Each wave takes up to ``limit`` tokens of every segment whose parent is done."""
        waves, tokens, before = [], [], len(self._starts)
        rows = (np.flatnonzero((self._start_of == start) & (self._lengths > 0)) for start in range(before))
        segments = [segment for start, own in enumerate(rows) for segment in self._branches(own, 0, start)]
        while segments:
            length = _wave_length(np.array([segment.stop - segment.start for segment in segments]), limit)
            block, following, ends = np.full((len(segments), length), -1), [], []
            for number, (own, start, stop, _) in enumerate(segments):
                reached = min(start + length, stop)
                block[number, : reached - start] = self._paths[own[0], start:reached]
                if reached < stop:
                    following.append(_Segment(own, reached, stop, number))
                else:
                    ends += [(row, number) for row in own[self._lengths[own] == stop]]
                    following += self._branches(own[self._lengths[own] > stop], stop, number)
            parents = [segment.parent for segment in segments]
            waves.append(_Wave(*block.shape, None if parents == [*range(before)] else self._tensor(parents), ends))
            tokens.append(block.flatten())
            segments, before = following, len(segments)
        flat = np.concatenate(tokens)
        places = np.unique(flat, return_index=True)[1][-len(self.tree.queries) :]
        return _Plan(waves, self._tensor(flat.clip(0)), self._tensor(flat >= 0), self._tensor(places))

    def _branches(self, rows: Ids, start: int, parent: int) -> Iterator[_Segment]:
        """The segments that ``rows`` go on with. All have the state ``parent`` at ``start``, and none ends there."""
        groups = [rows] if len(rows) else []
        while groups:
            rows = groups.pop()
            paths = self._paths[rows, start:]
            common = int(((paths != paths[0]).any(0) | (paths[0] < 0)).argmax())
            following = np.unique(paths[:, common])
            if common >= _WORTH_A_STATE or len(following) == 1:
                yield _Segment(rows, start, start + common, parent)
            else:
                groups += [rows[paths[:, common] == query] for query in following]


def _wave_length(left: Ids, limit: int) -> int:
    """The longest that is at most half padding, cut into equal parts of at most ``limit``."""
    left = np.sort(left)
    real = np.cumsum(left) + left * np.arange(len(left))[::-1]
    longest = int(left[2 * real >= left * len(left)].max())
    return -(-longest // -(-longest // limit))
