"""Attention over a prefix tree, at the cost of the pairs that the tree has."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.models.forward import kernels
from rlkit.models.forward.attention import MASKED, Layer, attend, attend_backward, merge
from rlkit.models.forward.tree import Block, PrefixTree

_TILE = 1024
"""The most queries in a block."""
_TRIANGLE = 256
"""The most queries in a causal block. The CPU's fused kernel computes the hidden half too."""
_WORTH_PRODUCTS = 2**16
"""From this many pairs in a block, oneDNN's products beat the CPU's fused kernel, which runs on MKL."""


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
            return _ByBlock.apply(q, k, v, self, layer)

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

    @functools.cached_property
    def tiles(self) -> list[Block]:
        """The tree's blocks, cut to size. The causal ones come first."""
        return sorted((tile for block in self.tree.blocks for tile in _cut(block)), key=lambda tile: not tile.causal)

    def bias(self, tile: Block, layer: Layer) -> Tensor | None:
        """``[Q, S]``, to be added to the scores; ``None`` where each query sees each key."""
        if not tile.causal and layer.window is None:
            return None
        distance = self.positions[tile.queries, None] - self.key_positions[tile.keys]
        return ((distance < 0) | (distance >= (layer.window or self.tree.index.shape[1]))) * MASKED


def _cut(block: Block) -> Iterator[Block]:
    queries, keys, causal = block
    size = queries.stop - queries.start
    if size <= (_TRIANGLE if causal else _TILE):
        yield block
        return
    early, late = slice(queries.start, queries.start + size // 2), slice(queries.start + size // 2, queries.stop)
    if causal:
        keys, late_keys = slice(keys.start, keys.start + size // 2), slice(keys.start + size // 2, keys.stop)
        yield from _cut(Block(late, late_keys, True))
    yield from _cut(Block(early, keys, causal))
    yield from _cut(Block(late, keys, False))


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

    The merge needs no gradient of its own: with the merged output and log-sum-exp, each block's backward pass gives
    its exact share. All is done in fp32: the CPU's bf16 attention is slower, by ten times on short backward passes.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, plan: TreeAttention, layer: Layer) -> Tensor:
        given = q, k, v
        q, k, v = (x.float() for x in given)
        result = q.new_empty(1, q.shape[2], q.shape[1], q.shape[3])
        out, lse = result.transpose(1, 2), q.new_empty(result.shape[:3]).transpose(1, 2)
        for tile in plan.tiles:
            rows, keys, causal = tile
            parts = q[:, :, rows], k[:, :, keys], v[:, :, keys]
            if _takes_fused_kernel(tile, layer, q):
                part, part_lse = kernels.flash_cpu(*parts, layer.scale, causal)
            else:
                part, part_lse = _by_kv_head(attend, parts, layer, plan.bias(tile, layer))
                part, part_lse = part.view(parts[0].shape), part_lse.view(parts[0].shape[:3])
            if causal:
                out[:, :, rows], lse[:, :, rows] = part, part_lse
            else:
                so_far = lse[:, :, rows]
                merge(out[:, :, rows], so_far, part, part_lse)
                torch.logaddexp(so_far, part_lse, out=so_far)
        result = result.to(given[2].dtype)
        ctx.save_for_backward(*given, result, lse)
        ctx.plan, ctx.layer = plan, layer
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = (x.float() for x in ctx.saved_tensors)
        grad, out, layer = grad.float().transpose(1, 2), out.transpose(1, 2), ctx.layer
        dq, dk, dv = map(torch.zeros_like, (q, k, v))
        for tile in ctx.plan.tiles:
            rows, keys, causal = tile
            parts = grad[:, :, rows], q[:, :, rows], k[:, :, keys], v[:, :, keys], out[:, :, rows], lse[:, :, rows]
            if _takes_fused_kernel(tile, layer, q):
                shares: Any = kernels.flash_cpu_backward(*parts, layer.scale, causal)
            else:
                shares = _by_kv_head(attend_backward, parts, layer, ctx.plan.bias(tile, layer))
            for total, share in zip((dq[:, :, rows], dk[:, :, keys], dv[:, :, keys]), shares, strict=True):
                total += share.view(total.shape)
        return dq, dk, dv, None, None


def _takes_fused_kernel(tile: Block, layer: Layer, q: Tensor) -> bool:
    pairs = (tile.queries.stop - tile.queries.start) * (tile.keys.stop - tile.keys.start)
    plain = q.is_cpu and layer.window is None and layer.softcap is None
    return plain and (tile.causal or pairs < _WORTH_PRODUCTS or not kernels.prefers_onednn(q))


def _by_kv_head(function: Any, parts: Sequence[Tensor], layer: Layer, bias: Tensor | None) -> Sequence[Tensor]:
    """Call ``function`` with each kv head's queries as one matrix: on a CPU a head at a time, to stay in the cache."""
    heads = min(x.shape[1] for x in parts)
    folded = [x.contiguous().view(heads, -1, *x.shape[3:]) for x in parts]
    bias = None if bias is None else bias.repeat(parts[0].shape[1] // heads, 1)
    if not parts[0].is_cpu:
        return function(*folded, layer, bias)
    return [torch.stack(x) for x in zip(*(function(*head, layer, bias) for head in zip(*folded)))]  # noqa: B905
