"""Computes the keys, values and states of prompts: each shared token once, and no cached token again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rlkit.engines.local.prefix_cache import Entry, PrefixCache
from rlkit.engines.local.snapshot import Snapshot
from rlkit.model_input import ModelInput
from rlkit.models.forward.attention import Layer
from rlkit.models.forward.cache_shape import CacheShape, Name
from rlkit.models.forward.recurrence import State
from rlkit.models.forward.routing import IN_CACHE
from rlkit.models.forward.tree import PrefixTree
from rlkit.models.forward.tree_recurrence import TreeRecurrence
from rlkit.models.vision.tower import Encoded
from rlkit.models.vision.tree import tree_attention


class _HaveAll(Exception):
    """The last keys and values are in, and nothing reads what follows."""


def prefill(
    snapshot: Snapshot, shape: CacheShape, cache: PrefixCache, inputs: Sequence[ModelInput], encoded: Encoded
) -> Iterator[tuple[Tensor, State | None]]:
    """Yield each prompt's content, ``[tokens, numbers]``, and the state after it. ``encoded`` has their pictures."""
    device, prompts = snapshot.device, [prompt.key for prompt in inputs]
    matches = [cache.match(prompt) for prompt in prompts]
    tree = PrefixTree(prompts, [known for _, known in matches])
    new = torch.empty(len(tree.tokens), shape.numbers, dtype=snapshot.dtype, device=device)
    recurrence = TreeRecurrence(tree, [entry.state if entry else None for entry, _ in matches], keeps_ends=True)
    if len(tree.tokens):
        attention = tree_attention(tree, device, snapshot.dtype, snapshot.body, inputs, encoded)
        known = [piece for run in tree.runs for piece in _cached(matches[run.row][0], run.shared, run.known)]
        order = torch.from_numpy(tree.places).to(device) if known else None

        *earlier, own = (shape.named(shape.grouped(content)) for content in (*known, new))
        last = None if shape.states else next(reversed(shape.written), None)

        def keep(name: Name, x: Tensor) -> Tensor:
            """Store the queries' ``x``, and return that of all the nodes."""
            if name in shape.written:
                own[name].copy_(x[0])
            if name == last:
                raise _HaveAll
            if order is None:
                return x.to(new.dtype)
            # A tensor at a time: for all at once, this would be as large as the cache.
            return torch.cat([piece[name] for piece in (*earlier, own)], 1).index_select(1, order)[None]

        def keep_and_attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
            return attention(q, keep(layer.names[0], k), keep(layer.names[1], v), layer)

        attention.paths.keep = keep
        attention.paths.known = lambda name: torch.cat([piece[name] for piece in earlier], 1)[None]
        with contextlib.suppress(_HaveAll):
            snapshot.body(
                **attention.inputs() | {"rlkit_attention": keep_and_attend, "rlkit_recurrence": recurrence},
                use_cache=False,
            )
        if snapshot.recorder:
            own[IN_CACHE].copy_(snapshot.recorder.take())

    for nodes, prompt, (entry, length), state in zip(tree.index, prompts, matches, recurrence.take_ends(), strict=True):
        rest = new.index_select(0, torch.from_numpy(tree.queries.searchsorted(nodes[length : len(prompt)])).to(device))
        yield torch.cat([*_cached(entry, 0, length), rest]) if length else rest, state


def _cached(entry: Entry | None, start: int, stop: int) -> Iterator[Tensor]:
    """The parts of the entry's pieces that cover these positions."""
    for piece in entry.pieces if entry else ():
        if len(part := piece[max(start, 0) : max(stop, 0)]):
            yield part
        start, stop = start - len(piece), stop - len(piece)
