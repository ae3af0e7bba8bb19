"""A dense store of keys and values, and attention over it."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from rlkit.models.forward import kernels
from rlkit.models.forward.attention import MASKED, Layer, attend, softmax_and_lse
from rlkit.models.forward.cache_shape import CacheShape

Owner = TypeVar("Owner")

_FEW_QUERIES, _MANY_KEYS = 8, 2**19
"""Where the CPU's fused kernel loses: so many queries for each kv head, and so many numbers in a layer's keys.

In bf16 it stays, because it alone keeps the scores in fp32 without a copy of the keys.
"""


def bucket(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24, ...: few distinct sizes, and at most a third wasted."""
    power = 1 << max(size - 1, 0).bit_length()
    return power * 3 // 4 if power >= 4 and size <= power * 3 // 4 else power


def moves(wanted: list[bool]) -> list[tuple[int, int]]:
    """Pairs of a freed slot and the later one that fills it, so that the wanted slots become the first ones."""
    count = sum(wanted)
    holes = [slot for slot in range(count) if not wanted[slot]]
    return list(zip(holes, (slot for slot in range(count, len(wanted)) if wanted[slot]), strict=True))


class Slots(Generic[Owner]):
    """The slots in use are always the first ones.

    Attributes:
        groups: ``[tensors, slots, heads, width, size]`` for each group of the ``CacheShape``.
        named: The same memory, ``[slots, heads, width, size]`` for each name.
        capacity: The slots and their width.
    """

    def __init__(self, shape: CacheShape, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self._nothing = shape, torch.empty(0, dtype=dtype, device=device)
        self.owners: list[Owner] = []
        self._allocate(0, 0)

    @property
    def nbytes(self) -> int:
        return sum(group.nbytes for group in self.groups)

    def _allocate(self, count: int, width: int) -> None:
        self.groups = [self._nothing.new_empty(n, count, heads, width, size) for n, heads, size in self.shape.groups]
        self.named, self.capacity, self._clean = self.shape.named(self.groups), (count, width), 0

    def resize(self, count: int, width: int) -> None:
        if (count, width) != self.capacity:
            if not (used := len(self.owners)):  # Freed first, the old memory can be part of the new.
                self._allocate(0, 0)
            old, kept = self.groups, min(self._clean, width)
            self._allocate(count, width)
            self.clean(kept)
            for group, before in zip(self.groups, old, strict=True):
                group[:, :used, :, :kept] = before[:, :used, :, :kept]

    def clean(self, width: int) -> None:
        """Masked keys must still be finite. Zeroing them late leaves a CPU's unused pages untouched."""
        if width > self._clean:
            end = min(width + 31, self.capacity[1]) if self._nothing.is_cpu else self.capacity[1]
            for group in self.groups:
                group[:, :, :, self._clean : end] = 0
            self._clean = end

    def append(self, owner: Owner, content: Tensor) -> None:
        if len(content):
            self.clean(len(content))
            for group, part in zip(self.groups, self.shape.grouped(content), strict=True):
                group[:, len(self.owners), :, : len(content)] = part
        self.owners.append(owner)

    def content(self, slot: int, length: int) -> Tensor:
        """A copy of a slot's first tokens, as ``append`` takes them."""
        content = self._nothing.new_empty(length, self.shape.numbers)
        for group, part in zip(self.groups, self.shape.grouped(content), strict=True):
            part.copy_(group[:, slot, :, :length])
        return content

    def keep(self, wanted: list[bool], width: int) -> None:
        """Free the other slots, and fill the holes with the last owners' first ``width`` tokens."""
        for hole, last in moves(wanted):
            for group in self.groups:
                group[:, hole, :, :width] = group[:, last, :, :width]
            self.owners[hole] = self.owners[last]
        del self.owners[sum(wanted) :]


class SlotAttention:
    """Attention to the first slots of a store, for one decoding step. It leaves out the sinks.

    Args:
        store: The keys and values.
        width: No slot holds more tokens.
        lengths: ``[slots]``, how many each holds.
        starts: ``[slots]``, the position of each one's first key.
        positions: ``[slots, rows per slot]``, those of the rows that attend to it.
    """

    def __init__(self, store: Slots[Any], width: int, lengths: Tensor, starts: Tensor, positions: Tensor) -> None:
        self._stored, self.width = store.named, width
        self.lengths, self.starts, self.positions = lengths, starts, positions
        self._used = store.shape.named([group[:, : len(lengths), :, :width] for group in store.groups])
        # Layers of one shape share these.
        self._biases: dict[tuple[int | None, ...], Tensor] = {}
        self._bags: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        self._spans: dict[tuple[int | None, ...], tuple[Tensor, Tensor, Tensor]] = {}

    def __call__(self, q: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
        """``q`` is ``[slots, kv heads, rows per slot * queries per kv head, D]``. Returns it attended, and the LSE."""
        k, v = (self._used[name] for name in layer.names)
        fused = layer.softcap is None and k.shape == v.shape
        same_keys = not layer.is_local or self.positions.shape[1] == 1
        if fused and same_keys and kernels.has_nvidia_flash(q.device, q.dtype, q.shape[3]):
            return self._flash_cuda(q, layer)
        if (kind := (q.shape[2], layer.window, layer.chunk)) not in self._biases:
            self._biases[kind] = self._bias(q.shape[2], layer)
        if q.is_cpu and layer.softcap is None:
            if q.dtype == torch.float32 and q.shape[2] <= _FEW_QUERIES and k.numel() >= _MANY_KEYS:
                return self._few_queries(q, k, layer, self._biases[kind])
            if fused:
                return kernels.flash_cpu(q, k, v, layer.scale, bias=self._biases[kind])
        return attend(q, k, v, layer, self._biases[kind])

    def _bias(self, queries: int, layer: Layer) -> Tensor:
        keys = torch.arange(self.width, device=self.lengths.device)
        hidden = keys >= self.lengths[:, None, None]
        if layer.is_local:
            first = layer.first_seen(self.positions) - self.starts[:, None]
            hidden = hidden | (keys < first.repeat_interleave(queries // first.shape[1], 1)[:, :, None])
        return hidden[:, None] * MASKED

    def _few_queries(self, q: Tensor, k: Tensor, layer: Layer, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Matrix kernels waste time on so few rows. ``embedding_bag`` sums the values as fast as it reads them."""
        (slots, heads, queries, _), values = q.shape, self._stored[layer.names[1]]
        if (heads, queries) not in self._bags:
            firsts = torch.arange(slots * heads).repeat_interleave(queries) * values.shape[2]
            indices = (firsts[:, None] + torch.arange(self.width)).flatten()
            self._bags[heads, queries] = indices, torch.arange(len(firsts)) * self.width
        scores = torch.add(bias, (k @ q.mT).mT.contiguous(), alpha=layer.scale)
        weights, lse = softmax_and_lse(scores)
        indices, starts = self._bags[heads, queries]
        out = F.embedding_bag(indices, values.flatten(0, 2), starts, mode="sum", per_sample_weights=weights.view(-1))
        return out.view(slots, heads, queries, -1), lse

    def _flash_cuda(self, q: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
        """Each head of each slot is one sequence in the whole store, of which only the keys in view are read."""
        slots, heads, queries, size = q.shape
        k, v = (self._stored[name][:slots] for name in layer.names)
        if (kind := (heads, queries, layer.window, layer.chunk)) not in self._spans:
            numbers = torch.arange(slots * heads + 1, dtype=torch.int32, device=q.device)
            hidden = torch.minimum((layer.first_seen(self.positions[:, 0]) - self.starts).clamp(min=0), self.lengths)
            hidden, used = (x.int().repeat_interleave(heads) for x in (hidden, self.lengths - hidden))
            self._spans[kind] = numbers * queries, numbers * k.shape[2] + F.pad(hidden, (0, 1)), used
        q_starts, k_starts, used = self._spans[kind]
        flat = q.reshape(-1, 1, size), k.view(-1, 1, size), v.view(-1, 1, size)
        out, lse = kernels.flash_cuda(*flat, layer.scale, q_starts, k_starts, (queries, self.width), k_used=used)
        lse = lse.nan_to_num_(torch.nan, posinf=MASKED) if layer.is_local else lse  # Where it sees no key.
        return out.view(q.shape), lse.view(q.shape[:3])
