"""A dense store of keys and values, and attention over it."""

from __future__ import annotations

from typing import Generic, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from rlkit.models.forward import kernels
from rlkit.models.forward.attention import MASKED, Layer, attend, softmax_and_lse
from rlkit.models.forward.probe import CacheShape

Owner = TypeVar("Owner")

_FEW_QUERIES, _MANY_KEYS = 8, 2**19
"""Where the CPU's fused kernel loses: so many queries for each kv head, and so many numbers in a layer's keys.

In bf16 it stays, because it alone keeps the scores in fp32 without a copy of the keys.
"""


def bucket(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24, ...: few distinct sizes, and at most a third wasted."""
    power = 1 << max(size - 1, 0).bit_length()
    return power * 3 // 4 if power >= 4 and size <= power * 3 // 4 else power


class Slots(Generic[Owner]):
    """``data`` is ``[layers, 2, slots, kv heads, width, D]``. The slots in use are always the first ones."""

    def __init__(self, shape: CacheShape, dtype: torch.dtype, device: torch.device) -> None:
        self.data = torch.empty(shape.layers, 2, 0, shape.heads, 0, shape.head_size, dtype=dtype, device=device)
        self.owners: list[Owner] = []
        self._clean = 0

    @property
    def capacity(self) -> tuple[int, int]:
        return self.data.shape[2], self.data.shape[4]

    def resize(self, count: int, width: int) -> None:
        if (count, width) != self.capacity:
            used = len(self.owners)
            if not used:  # Freed first, the old memory can be part of the new.
                self.data = self.data[:, :, :0, :, :0].clone()
            old = self.data
            self.data = old.new_empty(*old.shape[:2], count, old.shape[3], width, old.shape[5])
            kept, self._clean = min(self._clean, width) if used else 0, 0
            self.clean(kept)
            self.data[:, :, :used, :, :kept] = old[:, :, :used, :, :kept]

    def clean(self, width: int) -> None:
        """Masked keys must still be finite. Zeroing them late leaves a CPU's unused pages untouched."""
        if width > self._clean:
            end = min(width + 31, self.capacity[1]) if self.data.is_cpu else self.capacity[1]
            self.data[:, :, :, :, self._clean : end] = 0
            self._clean = end

    def append(self, owner: Owner, content: Tensor) -> None:
        if content.shape[3]:
            self.clean(content.shape[3])
            self.data[:, :, len(self.owners), :, : content.shape[3]] = content
        self.owners.append(owner)

    def keep(self, wanted: list[bool], width: int) -> None:
        """Free the other slots, and fill the holes with the last owners' first ``width`` tokens."""
        count = sum(wanted)
        holes = [slot for slot in range(count) if not wanted[slot]]
        for hole, last in zip(holes, (slot for slot in range(count, len(wanted)) if wanted[slot]), strict=True):
            self.data[:, :, hole, :, :width] = self.data[:, :, last, :, :width]
            self.owners[hole] = self.owners[last]
        del self.owners[count:]


class SlotAttention:
    """Attention to the first slots of a store, for one decoding step.

    Args:
        data: The store's tensor.
        width: No slot holds more tokens.
        lengths: ``[slots]``, how many each holds.
        distances: ``[slots, rows per slot]``, how far each row's position is from the slot's first key.
    """

    def __init__(self, data: Tensor, width: int, lengths: Tensor, distances: Tensor) -> None:
        self._data, self.lengths, self.distances = data, lengths, distances
        self.layers = data[:, :, : len(lengths), :, :width]
        self._biases: dict[int | None, Tensor] = {}
        self._bags: tuple[Tensor, Tensor] | None = None
        self._spans: tuple[Tensor, Tensor, Tensor] | None = None

    def __call__(self, q: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
        """``q`` is ``[slots, kv heads, rows per slot * queries per kv head, D]``. Returns it attended, and the LSE."""
        k, v = self.layers[layer.number]
        if layer.softcap is None and layer.window is None and kernels.has_flash_cuda(q.device, q.dtype, q.shape[3]):
            return self._flash_cuda(q, k, v, layer)
        if layer.window not in self._biases:
            self._biases[layer.window] = self._bias(q.shape[2], k.shape[2], layer.window)
        if q.is_cpu and layer.softcap is None:
            if q.dtype == torch.float32 and q.shape[2] <= _FEW_QUERIES and k.numel() >= _MANY_KEYS:
                return self._few_queries(q, k, layer, self._biases[layer.window])
            return kernels.flash_cpu(q, k, v, layer.scale, bias=self._biases[layer.window])
        return attend(q, k, v, layer, self._biases[layer.window])

    def _bias(self, queries: int, width: int, window: int | None) -> Tensor:
        keys = torch.arange(width, device=self.lengths.device)
        hidden = keys >= self.lengths[:, None, None]
        if window is not None:
            distances = self.distances.repeat_interleave(queries // self.distances.shape[1], 1)
            hidden = hidden | (distances[:, :, None] - keys >= window)
        return hidden[:, None] * MASKED

    def _few_queries(self, q: Tensor, k: Tensor, layer: Layer, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Matrix kernels waste time on so few rows. ``embedding_bag`` sums the values as fast as it reads them."""
        slots, heads, width, size = k.shape
        if self._bags is None:
            firsts = torch.arange(slots * heads).repeat_interleave(q.shape[2]) * self._data.shape[4]
            self._bags = (firsts[:, None] + torch.arange(width)).flatten(), torch.arange(len(firsts)) * width
        scores = torch.add(bias, (k @ q.mT).mT.contiguous(), alpha=layer.scale)
        weights, lse = softmax_and_lse(scores)
        values, (indices, starts) = self._data[layer.number, 1].view(-1, size), self._bags
        out = F.embedding_bag(indices, values, starts, mode="sum", per_sample_weights=weights.view(-1))
        return out.view(q.shape), lse

    def _flash_cuda(self, q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
        """Each head of each slot is one sequence, of which only the keys in use are read."""
        slots, heads, queries, size = q.shape
        if self._spans is None:
            numbers = torch.arange(slots * heads + 1, dtype=torch.int32, device=q.device)
            self._spans = numbers * queries, numbers * k.shape[2], self.lengths.int().repeat_interleave(heads)
        q_starts, k_starts, used = self._spans
        flat = q.reshape(-1, 1, size), k.view(-1, 1, size), v.view(-1, 1, size)
        out, lse = kernels.flash_cuda(*flat, layer.scale, q_starts, k_starts, (queries, k.shape[2]), k_used=used)
        return out.view(q.shape), lse.view(q.shape[:3])
