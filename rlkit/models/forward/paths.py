"""A pass's tokens as sequences, for layers that must see each sequence's past by itself."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from rlkit.models.forward.cache_shape import Name
from rlkit.models.forward.tree import PrefixTree


class Path(NamedTuple):
    """Sequences with equally many new tokens.

    Attributes:
        tokens: ``[B, Q]``, the places of the new tokens in the pass.
        starts: ``[B, 1]``, how many tokens come before them.
        width: None has more before them.
        read: Given a name and positions ``[B, S]``, what was kept there: ``[B, heads, S, size]``. Where a sequence
            has no such past, any finite numbers.
        keep: Takes a name, and ``[B, heads, Q, size]`` for the new tokens.
    """

    tokens: Tensor
    starts: Tensor
    width: int
    read: Callable[[Name, Tensor], Tensor]
    keep: Callable[[Name, Tensor], None]


Results = list[Tensor | None]
Work = Callable[[Path], Results]
"""Returns tensors ``[B, Q, ...]``."""


class Paths(Protocol):
    """Passed to a model's ``forward`` as ``rlkit_paths``."""

    @property
    def positions(self) -> Tensor:
        """``[tokens]``, how many tokens come before each in its sequence."""

    def map(self, work: Work) -> Results:
        """The results of ``work`` for all the tokens, ``[1, tokens, ...]``."""


def joined(results: list[Results]) -> Results:
    each: Any = zip(*results, strict=True)
    return [None if parts[0] is None else torch.cat([x.flatten(0, 1) for x in parts])[None] for parts in each]


class TreePaths:
    """A path for each sequence that adds tokens to a tree.

    Attributes:
        known: Gives what was kept of the nodes that are not queries, ``[1, heads, nodes, size]``.
        keep: Is given what was kept of the queries.
    """

    def __init__(self, tree: PrefixTree, positions: Tensor) -> None:
        self.tree, self.positions = tree, positions
        self.known: Callable[[Name], Tensor] | None = None
        self.keep: Callable[[Name, Tensor], object] | None = None

    @functools.cached_property
    def _places(self) -> Tensor:
        """``tree.index``, with the known nodes numbered before the queries."""
        return torch.from_numpy(self.tree.places[self.tree.index]).to(self.positions.device)

    def map(self, work: Work) -> Results:
        kept: dict[Name, list[Tensor]] = {}
        has_known = len(self.tree.queries) < len(self.tree.positions)
        known = functools.cache(lambda name: [self.known(name)] if self.known and has_known else [])

        def keep(name: Name, x: Tensor) -> None:
            kept.setdefault(name, []).append(x)

        def read(places: Tensor, name: Name, positions: Tensor) -> Tensor:
            nodes = torch.cat([*known(name), *kept.get(name, ())], 2)
            return nodes.index_select(2, places[positions[0].clamp(0, len(places) - 1)])

        results, tokens = [], torch.arange(len(self.positions), device=self.positions.device)
        for run in (run for run in self.tree.runs if run.length > run.known):
            own_read = functools.partial(read, self._places[run.row, : run.known])
            starts = self.positions[run.first_query].view(1, 1)
            results.append(work(Path(tokens[None, run.queries], starts, run.known, own_read, keep)))
        for name, parts in kept.items() if self.keep else ():
            self.keep(name, torch.cat(parts, 2))  # type: ignore[misc]
        return joined(results)
