"""Token sequences laid out so that each distinct prefix stands once."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]


def common_prefix(a: Ids, b: Ids) -> int:
    """How many tokens ``a`` and ``b`` share at their start."""
    size = min(len(a), len(b))
    different = a[:size] != b[:size]
    return int(different.argmax()) if different.any() else size


class Block(NamedTuple):
    """A rectangle of the attention matrix. If ``causal``, the queries and keys are the same tokens."""

    queries: slice
    keys: slice
    causal: bool


class Run(NamedTuple):
    """What one sequence adds to the tree: its tokens from ``shared`` on, of which those from ``known`` on are new."""

    row: int
    shared: int
    known: int
    length: int
    first_node: int
    first_query: int

    def nodes(self, start: int, stop: int) -> slice:
        return slice(self.first_node + start - self.shared, self.first_node + stop - self.shared)

    @property
    def queries(self) -> slice:
        return slice(self.first_query, self.first_query + self.length - self.known)


class PrefixTree:
    """The trie of some sequences, a node per token, in depth-first order.

    Args:
        sequences: Token ids.
        known: For each sequence, how many leading tokens have cached keys and values. Those nodes are
            attended to but not computed. The other nodes are the *queries*: the model's input.

    Attributes:
        index: ``[N, T]``, the node of each token; 0 past a sequence's end.
        positions: Each node's position in its sequences.
        queries: The nodes to compute.
        tokens: Their token ids.
    """

    def __init__(self, sequences: Sequence[Ids], known: Sequence[int] | None = None) -> None:
        self.index = np.zeros((len(sequences), max(map(len, sequences))), np.int64)
        self.known = list(known or [0] * len(sequences))
        self.runs: list[Run] = []
        nodes = queries = 0
        previous = None
        for row in sorted(range(len(sequences)), key=lambda row: sequences[row].tobytes()):
            length, shared = len(sequences[row]), 0
            if previous is not None:
                shared = common_prefix(sequences[previous], sequences[row])
                if self.known[previous] > self.known[row]:  # What this row must compute, it cannot take from that one.
                    shared = min(shared, self.known[row])
                self.index[row, :shared] = self.index[previous, :shared]
            self.index[row, shared:length] = np.arange(nodes, nodes + length - shared)
            run = Run(row, shared, max(shared, self.known[row]), length, nodes, queries)
            self.runs.append(run)
            nodes, queries, previous = nodes + length - shared, run.queries.stop, row
        self.positions = np.concatenate([np.arange(run.shared, run.length) for run in self.runs])
        self.queries = np.concatenate([self.index[run.row, run.known : run.length] for run in self.runs])
        self.tokens = np.concatenate([sequences[run.row][run.known :] for run in self.runs])

    @functools.cached_property
    def places(self) -> Ids:
        """Each node's place, if the known nodes stand first and the queries after them."""
        return np.concatenate([np.setdiff1d(np.arange(len(self.positions)), self.queries), self.queries]).argsort()

    @functools.cached_property
    def blocks(self) -> list[Block]:
        """Rectangles that pair each query with each of its ancestors once. The causal ones come first.

        In depth-first order, all the later sequences that share a stretch of keys are one range of queries.
        """
        blocks = []
        for i, run in enumerate(self.runs):
            blocks.append(Block(run.queries, run.nodes(run.known, run.length), True))
            blocks.append(Block(run.queries, run.nodes(run.shared, run.known), False))
            depth, end = run.length, run.queries.stop
            for j in range(i + 1, len(self.runs) + 1):
                shared = max(run.shared, self.runs[j].shared if j < len(self.runs) else 0)
                if shared < depth:
                    blocks.append(Block(slice(run.queries.stop, end), run.nodes(shared, depth), False))
                    depth = shared
                if depth == run.shared:
                    break
                end = self.runs[j].queries.stop
        blocks = [b for b in blocks if b.queries.stop > b.queries.start and b.keys.stop > b.keys.start]
        return sorted(blocks, key=lambda block: not block.causal)
