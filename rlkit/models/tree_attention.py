"""Attention over a prefix tree, at the cost of the pairs that the tree has."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.models import kernels
from rlkit.models.attention import MASKED, Layer, attend, attention_scores, merge
from rlkit.models.tree import Block, PrefixTree

_TILE = 512
"""Queries at a time where the scores are held in memory."""


class TreeAttention:
    """An ``Attention`` whose queries are ``tree.queries`` and whose keys are all the tree's nodes."""

    def __init__(self, tree: PrefixTree, device: torch.device, dtype: torch.dtype) -> None:
        self.tree, self.device, self.dtype = tree, device, dtype
        self.key_positions = torch.from_numpy(tree.positions).to(device)
        self.positions = torch.from_numpy(tree.positions[tree.queries]).to(device)

    def inputs(self) -> dict[str, Any]:
        """The arguments of the model's ``forward``."""
        ids = torch.from_numpy(self.tree.tokens).to(self.device)
        return {"input_ids": ids[None], "position_ids": self.positions[None], "rlkit_attention": self}

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        if layer.window is not None and layer.window >= self.tree.index.shape[1]:
            layer = layer._replace(window=None)
        if layer.softcap is None and kernels.has_flash_cuda(self.device, self.dtype, q.shape[-1]):
            return self._by_path(q, k, v, layer)
        with torch.autocast(self.device.type, enabled=False):
            # The CPU's bf16 attention is slower than its fp32 one, by ten times on short backward passes.
            return _ByBlock.apply(q.float(), k.float(), v.float(), self, layer).to(v.dtype)

    def _by_path(self, q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        """One variable-length call, in which each sequence's new tokens see a copy of its whole path."""
        paths, q_starts, k_starts, longest = self._paths
        k, v = (_Gather.apply(x[0].transpose(0, 1).to(self.dtype), paths) for x in (k, v))
        q = q[0].transpose(0, 1).to(self.dtype)
        out, _ = kernels.flash_cuda(q, k, v, layer.scale, q_starts, k_starts, longest, causal=True, window=layer.window)
        return out[None]

    @functools.cached_property
    def _paths(self) -> tuple[Tensor, Tensor, Tensor, tuple[int, int]]:
        runs = [run for run in self.tree.runs if run.length > run.known]
        paths = np.concatenate([self.tree.index[run.row, : run.length] for run in runs])
        sizes = np.array([(0, 0), *((run.length - run.known, run.length) for run in runs)])
        starts = torch.tensor(sizes.cumsum(0).T.copy(), dtype=torch.int32, device=self.device)
        longest = int(sizes[:, 0].max()), int(sizes[:, 1].max())
        return torch.from_numpy(paths).to(self.device), starts[0], starts[1], longest

    def blocks(self, layer: Layer) -> Iterator[tuple[Block, Tensor | None]]:
        """The tree's blocks; where the fused kernel cannot take them, in tiles with their masks."""
        for block in self.tree.blocks:
            if self.device.type == "cpu" and layer.window is None and layer.softcap is None:
                yield block, None
                continue
            for start in range(block.queries.start, block.queries.stop, _TILE):
                queries = slice(start, min(start + _TILE, block.queries.stop))
                distance = self.positions[queries, None] - self.key_positions[block.keys]
                hidden = (distance < 0) | (distance >= (layer.window or self.tree.index.shape[1]))
                yield block._replace(queries=queries), hidden * MASKED


class _Gather(torch.autograd.Function):
    """``index_select`` in which a shared key's many gradients add up in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.shape = index, x.shape
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, ctx.index, grad.float()), None


class _ByBlock(torch.autograd.Function):
    """Attends block by block and merges by log-sum-exp.

    The merge needs no gradient of its own: with the merged output and log-sum-exp, each block's
    backward pass gives its exact share.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, plan: TreeAttention, layer: Layer) -> Tensor:
        result = q.new_empty(1, q.shape[2], q.shape[1], q.shape[3])
        out, lse = result.transpose(1, 2), q.new_empty(result.shape[:3]).transpose(1, 2)
        for (rows, keys, causal), bias in plan.blocks(layer):
            parts = q[:, :, rows], k[:, :, keys], v[:, :, keys]
            if bias is None:
                part, part_lse = kernels.flash_cpu(*parts, layer.scale, causal)
            else:
                part, part_lse = (x.flatten(1, 2) for x in attend(*_grouped(k, *parts), layer=layer, bias=bias))
            if causal:
                out[:, :, rows], lse[:, :, rows] = part, part_lse
            else:
                so_far = lse[:, :, rows]
                merge(out[:, :, rows], so_far, part, part_lse)
                torch.logaddexp(so_far, part_lse, out=so_far)
        ctx.save_for_backward(q, k, v, result, lse)
        ctx.plan, ctx.layer = plan, layer
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        grad, out = grad.transpose(1, 2), out.transpose(1, 2)
        dq, dk, dv = map(torch.zeros_like, (q, k, v))
        for (rows, keys, causal), bias in ctx.plan.blocks(ctx.layer):
            parts = grad[:, :, rows], q[:, :, rows], k[:, :, keys], v[:, :, keys], out[:, :, rows], lse[:, :, rows]
            if bias is None:
                shares = kernels.flash_cpu_backward(*parts, ctx.layer.scale, causal)
            else:
                shares = _attend_backward(*_grouped(k, *parts), layer=ctx.layer, bias=bias)
            for total, share in zip((dq[:, :, rows], dk[:, :, keys], dv[:, :, keys]), shares, strict=True):
                total += share
        return dq, dk, dv, None, None


def _grouped(k: Tensor, *tensors: Tensor) -> Any:
    """Split the heads into ``[kv heads, queries per kv head]``; keys and values then broadcast."""
    return [x.unflatten(1, (k.shape[1], -1)) for x in tensors]


def _attend_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *, layer: Layer, bias: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    scores = attention_scores(q, k, layer)
    weights = (scores + bias - lse[..., None]).exp_()
    d_scores = (grad @ v.mT).sub_((grad * out).sum(-1, keepdim=True)).mul_(weights).mul_(layer.scale)
    if layer.softcap is not None:
        d_scores *= 1 - (scores / layer.softcap).square()
    return (d_scores @ k).flatten(1, 2), (d_scores.mT @ q).sum(2), (weights.mT @ grad).sum(2)
