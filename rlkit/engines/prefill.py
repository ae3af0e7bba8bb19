"""Computes the keys and values of prompts: each shared token once, and no cached token again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rlkit.engines.prefix_cache import PrefixCache
from rlkit.engines.snapshot import Snapshot
from rlkit.models.attention import Layer
from rlkit.models.probe import CacheShape
from rlkit.models.tree import Ids, PrefixTree
from rlkit.models.tree_attention import TreeAttention


class _HaveAll(Exception):
    """The last layer has its keys and values, and nothing reads what follows."""


def prefill(snapshot: Snapshot, shape: CacheShape, cache: PrefixCache, prompts: Sequence[Ids]) -> Iterator[Tensor]:
    """Yield each prompt's keys and values, ``[layers, 2, kv heads, tokens, D]``."""
    device = snapshot.device
    matches = [cache.match(prompt) for prompt in prompts]
    tree = PrefixTree(prompts, [known for _, known in matches])
    size = (shape.layers, 2, shape.heads, len(tree.positions), shape.head_size)
    store = torch.empty(size, dtype=snapshot.dtype, device=device)
    for run in tree.runs:
        entry, start = matches[run.row][0], 0
        for piece in entry.pieces if entry else ():
            low, high = max(start, run.shared), min(start + piece.shape[3], run.known)
            if low < high:
                store[:, :, :, run.nodes(low, high)] = piece[:, :, :, low - start : high - start]
            start += piece.shape[3]

    if len(tree.tokens):
        attention = TreeAttention(tree, device, snapshot.dtype)
        new = torch.from_numpy(tree.queries).to(device)

        def keep_and_attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
            kept = store[layer.number].index_copy_(2, new, torch.cat([k, v]).to(store.dtype))
            if layer.number == shape.layers - 1:
                raise _HaveAll
            return attention(q, kept[:1], kept[1:], layer)

        with contextlib.suppress(_HaveAll):
            snapshot.model.base_model(**attention.inputs() | {"rlkit_attention": keep_and_attend}, use_cache=False)

    index = torch.from_numpy(tree.index).to(device)
    for nodes, prompt in zip(index, prompts, strict=True):
        yield store.index_select(3, nodes[: len(prompt)])
