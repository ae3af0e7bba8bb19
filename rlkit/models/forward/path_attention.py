"""Attention over a prefix tree by a GPU's flash kernel: each sequence's new tokens see a copy of its path."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlkit.models.forward import kernels
from rlkit.models.forward.attention import Layer, add_sinks, sinks_gradient
from rlkit.models.forward.tree import Ids, PrefixTree

_COPIED_KEYS = 2**16
"""How many tokens' keys one call may copy, unless a single path is longer."""


class Call(NamedTuple):
    """One variable-length call: a range of the queries, the nodes that they see, and the kernel's arguments."""

    queries: slice
    nodes: Tensor
    spans: tuple[Tensor, Tensor, tuple[int, int]]


def plan_calls(tree: PrefixTree, layer: Layer, device: torch.device) -> list[Call]:
    groups: list[list[tuple[int, Ids]]] = []
    room = 0
    for queries, nodes in _sequences(tree, layer):
        if len(nodes) > room:
            groups.append([])
            room = _COPIED_KEYS
        groups[-1].append((queries, nodes))
        room -= len(nodes)
    calls, first = [], 0
    for group in groups:
        sizes = np.array([(0, 0), *((queries, len(nodes)) for queries, nodes in group)])
        starts = torch.tensor(sizes.cumsum(0).T.copy(), dtype=torch.int32, device=device)
        spans = starts[0], starts[1], (int(sizes[:, 0].max()), int(sizes[:, 1].max()))
        index = torch.from_numpy(np.concatenate([nodes for _, nodes in group])).to(device)
        calls.append(Call(slice(first, first := first + int(sizes[:, 0].sum())), index, spans))
    return calls


def _sequences(tree: PrefixTree, layer: Layer) -> Iterator[tuple[int, Ids]]:
    """A count of queries, and the nodes that they see, of which they are the last. A chunk is a sequence."""
    for run in tree.runs:
        start = run.known
        while start < run.length:
            first = max(layer.first_seen(start), 0)
            stop = min(first + layer.chunk, run.length) if layer.chunk else run.length
            yield stop - start, tree.index[run.row, first:stop]
            start = stop


class ByPath(torch.autograd.Function):
    """Takes ``[tokens, heads, D]``. The copies are made again for the backward pass, so they never add up."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, calls: list[Call], layer: Layer
    ) -> Any:
        outs, lses = [], []
        for queries, nodes, spans in calls:
            parts = q[queries], k.index_select(0, nodes), v.index_select(0, nodes)
            out, lse = kernels.flash_cuda(*parts, layer.scale, *spans, causal=True, window=layer.window)
            outs.append(out)
            lses.append(lse if sinks is None else add_sinks(out.transpose(0, 1), lse, sinks[:, None]))
        out = torch.cat(outs) if outs[1:] else outs[0]
        ctx.save_for_backward(q, k, v, sinks, out, *lses)
        ctx.calls, ctx.layer = calls, layer
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, sinks, out, *lses), layer = ctx.saved_tensors, ctx.layer
        calls: list[Call] = ctx.calls
        grad, dq = grad.contiguous(), torch.empty_like(q)
        dk, dv = (torch.zeros_like(x, dtype=torch.float32) for x in (k, v))  # A shared key has many gradients.
        for (queries, nodes, spans), lse in zip(calls, lses, strict=True):
            parts = grad[queries], q[queries], k.index_select(0, nodes), v.index_select(0, nodes), out[queries], lse
            dq[queries], k_share, v_share = kernels.flash_cuda_backward(*parts, layer.scale, *spans, layer.window)
            dk.index_add_(0, nodes, k_share.float())
            dv.index_add_(0, nodes, v_share.float())
        if not ctx.needs_input_grad[3]:
            return dq, dk, dv, None, None, None
        d_sinks = sinks_gradient(grad.transpose(0, 1), out.transpose(0, 1), torch.cat(lses, 1), sinks)
        return dq, dk, dv, d_sinks, None, None
