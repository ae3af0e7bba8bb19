"""Rounds float32 weights to bfloat16 or float16 without losing small updates.

A published weight is a bfloat16 value, so rounding to the nearest one hides every update until the sum reaches half a
unit in the last place. Here a fixed pseudo-random 16-bit number is added to the weight's bits, and the low 16 bits are
dropped. That is unbiased, and leaves a bfloat16 value as it is. The number depends only on the weight's name and the
position in it, so the learner, engines, ranks and a resumed run agree to the bit. For float16 it has 13 bits.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import zlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

_PERIOD = 131_071
"""The noise repeats after so many elements. A prime, so that the rows of a matrix do not line up with it."""
_LARGEST = 0x7FFF0000
"""The bits of a GPU's NaN are higher, and would overflow into the sign."""
_LOST = {torch.bfloat16: 16, torch.float16: 13}
"""The low bits of a float32 that each format lacks."""


def round_to_bfloat16(weight: Tensor, name: str) -> Tensor:
    """``weight`` is in float32. The result has no gradient."""
    rounded = torch.empty(weight.shape, dtype=torch.bfloat16, device=weight.device)
    bits, high = _bits(weight.contiguous()), rounded.view(-1).view(torch.int16)
    for part, noise in _noise(bits, name, 0, _LOST[torch.bfloat16]):
        high[part] = _noisy(bits[part], noise).bitwise_right_shift_(16)
    return rounded


def round_to_float16(weight: Tensor, name: str) -> Tensor:
    """Likewise. Values below 6e-5 then go to the nearest float16, which is at most 3e-8 away."""
    rounded = torch.empty(weight.shape, dtype=torch.float16, device=weight.device)
    bits = _bits(weight.contiguous())
    for part, noise in _noise(bits, name, 0, _LOST[torch.float16]):
        rounded.view(-1)[part] = (
            _noisy(bits[part], noise).bitwise_and_(-(1 << _LOST[torch.float16])).view(torch.float32)
        )
    return rounded


@contextlib.contextmanager
def rounded_in_place(shard: Tensor, name: str, start: int, dtype: torch.dtype = torch.bfloat16) -> Iterator[None]:
    """For the while, the float32 ``shard`` holds its rounded values. It begins at element ``start`` of its weight."""
    bits, lost = _bits(shard), _LOST[dtype]
    dropped = torch.empty_like(bits, dtype=torch.int16)
    for part, noise in _noise(bits, name, start, lost):
        noisy = _noisy(bits[part], noise)
        dropped[part], bits[part] = noisy, noisy & -(1 << lost)
    try:
        yield
    finally:
        for part, noise in _noise(bits, name, start, lost):
            bits[part] += (dropped[part].int() & ((1 << lost) - 1)) - noise


def _bits(weight: Tensor) -> Tensor:
    return weight.data.view(-1).view(torch.int32)


def _noisy(bits: Tensor, noise: Tensor) -> Tensor:
    return (bits if bits.is_cpu else bits.clamp(max=_LARGEST)) + noise


def _noise(bits: Tensor, name: str, start: int, lost: int) -> Iterator[tuple[slice, Tensor]]:
    """The noise, in pieces that stay in a CPU's cache or repay a GPU's launch."""
    table = _table(bits.device, lost)
    size, offset = len(table) - _PERIOD, (zlib.crc32(name.encode()) + start) % _PERIOD
    for first in range(0, len(bits), size):
        yield slice(first, first + size), table[offset : offset + min(size, len(bits) - first)]


@functools.cache
def _table(device: torch.device, lost: int) -> Tensor:
    """From a hash, since no library promises the same random numbers in its next release."""
    period = np.frombuffer(hashlib.shake_128(b"rlkit").digest(2 * _PERIOD), "<u2").astype(np.int32) >> (16 - lost)
    with torch.inference_mode(False):
        return torch.from_numpy(period).to(device).repeat(3 if device.type == "cpu" else 65)
