"""Attention over a prefix tree, at the cost of the pairs that the tree has."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlkit.models.forward import kernels
from rlkit.models.forward.attention import MASKED, Layer, add_sinks, attend, attend_backward, merge, sinks_gradient
from rlkit.models.forward.path_attention import ByPath, Call, plan_calls
from rlkit.models.forward.paths import TreePaths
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
        self.paths = TreePaths(tree, self.positions)
        self._calls: dict[tuple[int | None, ...], list[Call]] = {}
        self._tiles: dict[tuple[int | None, ...], list[tuple[Block, bool]]] = {}

    def inputs(self) -> dict[str, Any]:
        """The arguments of the model's ``forward``."""
        ids = torch.from_numpy(self.tree.tokens).to(self.device)
        return {
            "input_ids": ids[None],
            "position_ids": self.positions[None],
            "rlkit_attention": self,
            "rlkit_paths": self.paths,
        }

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        size = v.shape[3]
        if size != q.shape[3]:  # The fused kernels want one size.
            wide = max(size, q.shape[3])
            q, k, v = (F.pad(x, (0, wide - x.shape[3])) if x.shape[3] < wide else x for x in (q, k, v))
        sinks = None if layer.sinks is None else layer.sinks.float()
        layer = layer.within(self.tree.index.shape[1])._replace(sinks=None)
        has_flash = kernels.has_flash_cuda if sinks is None else kernels.has_nvidia_flash
        with torch.autocast(self.device.type, enabled=False):
            if layer.softcap is None and has_flash(self.device, self.dtype, q.shape[3]):
                if (kind := (layer.window, layer.chunk)) not in self._calls:
                    self._calls[kind] = plan_calls(self.tree, layer, self.device)
                q, k, v = (x[0].transpose(0, 1).to(self.dtype) for x in (q, k, v))
                out = ByPath.apply(q, k, v, sinks, self._calls[kind], layer)[None]
            else:
                out = _ByBlock.apply(q, k, v, sinks, self, layer)
        return out if size == out.shape[3] else out[..., :size]

    def tiles(self, layer: Layer) -> list[tuple[Block, bool]]:
        """The blocks that ``layer`` sees, cut to size, and whether its window or chunk hides a part of each.

        The causal ones come first.
        """
        if (kind := (layer.window, layer.chunk)) not in self._tiles:
            tiles, first_seen = [], layer.first_seen(self.tree.positions[self.tree.queries])
            for queries, keys, causal in (tile for block in self.tree.blocks for tile in _cut(block)):
                hidden = first_seen[queries] - self.tree.positions[keys.start]
                if (start := keys.start + max(int(hidden.min()), 0)) < keys.stop:
                    tiles.append((Block(queries, slice(start, keys.stop), causal), keys.start + hidden.max() > start))
            self._tiles[kind] = sorted(tiles, key=lambda pair: not pair[0].causal)
        return self._tiles[kind]

    def bias(self, tile: Block, layer: Layer) -> Tensor:
        """``[Q, S]``, to be added to the scores."""
        queries, keys = self.positions[tile.queries, None], self.key_positions[tile.keys]
        return ((keys > queries) | (keys < layer.first_seen(queries))) * MASKED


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


class _ByBlock(torch.autograd.Function):
    """Attends block by block and merges by log-sum-exp.

    The merge needs no gradient of its own: with the merged output and log-sum-exp, each block's backward pass gives
    its exact share. All is done in fp32: the CPU's bf16 attention is slower, by ten times on short backward passes.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, plan: TreeAttention, layer: Layer
    ) -> Tensor:
        given = q, k, v
        q, k, v = (x.float() for x in given)
        result = q.new_empty(1, q.shape[2], q.shape[1], q.shape[3])
        out, lse = result.transpose(1, 2), q.new_empty(result.shape[:3]).transpose(1, 2)
        for tile, limited in plan.tiles(layer):
            rows, keys, causal = tile
            parts, fused = (q[:, :, rows], k[:, :, keys], v[:, :, keys]), _takes_fused_kernel(tile, layer, q)
            bias = plan.bias(tile, layer) if limited or (causal and not fused) else None
            if fused:
                part, part_lse = kernels.flash_cpu(*parts, layer.scale, causal and bias is None, bias)
            else:
                part, part_lse = _by_kv_head(attend, parts, layer, bias)
                part, part_lse = part.view(parts[0].shape), part_lse.view(parts[0].shape[:3])
            if causal:
                out[:, :, rows], lse[:, :, rows] = part, part_lse
            else:
                so_far = lse[:, :, rows]
                merge(out[:, :, rows], so_far, part, part_lse)
                torch.logaddexp(so_far, part_lse, out=so_far)
        if sinks is not None:
            lse = add_sinks(out, lse, sinks[:, None])
        result = result.to(given[2].dtype)
        ctx.save_for_backward(*given, result, lse, sinks)
        ctx.plan, ctx.layer = plan, layer
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *saved, sinks = ctx.saved_tensors
        q, k, v, out, lse = (x.float() for x in saved)
        grad, out, layer = grad.float().transpose(1, 2), out.transpose(1, 2), ctx.layer
        dq, dk, dv = map(torch.zeros_like, (q, k, v))
        for tile, limited in ctx.plan.tiles(layer):
            rows, keys, causal = tile
            parts = grad[:, :, rows], q[:, :, rows], k[:, :, keys], v[:, :, keys], out[:, :, rows], lse[:, :, rows]
            fused = _takes_fused_kernel(tile, layer, q)
            bias = ctx.plan.bias(tile, layer) if limited or (causal and not fused) else None
            if fused:
                shares: Any = kernels.flash_cpu_backward(*parts, layer.scale, causal and bias is None, bias)
            else:
                shares = _by_kv_head(attend_backward, parts, layer, bias)
            for total, share in zip((dq[:, :, rows], dk[:, :, keys], dv[:, :, keys]), shares, strict=True):
                total += share.view(total.shape)
        d_sinks = sinks_gradient(grad[0], out[0], lse[0], sinks) if ctx.needs_input_grad[3] else None
        return dq, dk, dv, d_sinks, None, None


def _takes_fused_kernel(tile: Block, layer: Layer, q: Tensor) -> bool:
    pairs = (tile.queries.stop - tile.queries.start) * (tile.keys.stop - tile.keys.start)
    plain = q.is_cpu and layer.softcap is None
    return plain and (tile.causal or pairs < _WORTH_PRODUCTS or not kernels.prefers_onednn(q))


def _by_kv_head(function: Any, parts: Sequence[Tensor], layer: Layer, bias: Tensor | None) -> Sequence[Tensor]:
    """Call ``function`` with each kv head's queries as one matrix: on a CPU a head at a time, to stay in the cache."""
    heads = min(x.shape[1] for x in parts)
    folded = [x.contiguous().view(heads, -1, *x.shape[3:]) for x in parts]
    bias = None if bias is None else bias.repeat(parts[0].shape[1] // heads, 1)
    if not parts[0].is_cpu:
        return function(*folded, layer, bias)
    return [torch.stack(x) for x in zip(*(function(*head, layer, bias) for head in zip(*folded)))]  # noqa: B905
