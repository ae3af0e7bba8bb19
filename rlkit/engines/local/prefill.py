"""Computes the keys and values of prompts: each shared token once, and no cached token again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from rlkit.engines.local.prefix_cache import Entry, PrefixCache
from rlkit.engines.local.snapshot import Snapshot
from rlkit.models.forward.attention import Layer
from rlkit.models.forward.probe import CacheShape
from rlkit.models.forward.tree import Ids, PrefixTree
from rlkit.models.forward.tree_attention import TreeAttention


class _HaveAll(Exception):
    """The last layer has its keys and values, and nothing reads what follows."""


def prefill(snapshot: Snapshot, shape: CacheShape, cache: PrefixCache, prompts: Sequence[Ids]) -> Iterator[Tensor]:
    """Yield each prompt's keys and values, ``[layers, 2, kv heads, tokens, D]``."""
    device = snapshot.device
    matches = [cache.match(prompt) for prompt in prompts]
    tree = PrefixTree(prompts, [known for _, known in matches])
    new = torch.empty(
        shape.layers, 2, shape.heads, len(tree.tokens), shape.head_size, dtype=snapshot.dtype, device=device
    )
    if len(tree.tokens):
        attention = TreeAttention(tree, device, snapshot.dtype)
        known = [piece for run in tree.runs for piece in _cached(matches[run.row][0], run.shared, run.known)]
        if known:
            places = np.concatenate([np.setdiff1d(np.arange(len(tree.positions)), tree.queries), tree.queries])
            order = torch.from_numpy(places.argsort()).to(device)

        def keep_and_attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
            nodes = new[layer.number].copy_(torch.cat([k, v]))
            if layer.number == shape.layers - 1:
                raise _HaveAll
            if known:  # A layer at a time: for all at once, this would be as large as the cache.
                nodes = torch.cat([*(piece[layer.number] for piece in known), nodes], 2).index_select(2, order)
            return attention(q, nodes[:1], nodes[1:], layer)

        with contextlib.suppress(_HaveAll):
            snapshot.model.base_model(**attention.inputs() | {"rlkit_attention": keep_and_attend}, use_cache=False)

    for nodes, prompt, (entry, length) in zip(tree.index, prompts, matches, strict=True):
        own = new.index_select(3, torch.from_numpy(tree.queries.searchsorted(nodes[length : len(prompt)])).to(device))
        yield torch.cat([*_cached(entry, 0, length), own], 3) if length else own


def _cached(entry: Entry | None, start: int, stop: int) -> Iterator[Tensor]:
    """The parts of the entry's pieces that cover these positions."""
    for piece in entry.pieces if entry else ():
        if (part := piece[:, :, :, max(start, 0) : max(stop, 0)]).shape[3]:
            yield part
        start, stop = start - piece.shape[3], stop - piece.shape[3]
