"""A token's weight, from the ratio of its probability under the learner to that under the engine which drew it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rlkit.errors import InputError

Correction = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _Bounds:
    high: float = 3.0
    low: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.low <= 1 <= self.high:
            raise InputError(f"The bounds of {self} must be 0 or more, and have 1 between them.")


class Truncated(_Bounds):
    """Truncated importance sampling: the weight p_old / p_engine, clamped to the bounds."""

    def __call__(self, ratio: Tensor) -> Tensor:
        return ratio.clamp(self.low, self.high)


class Masked(_Bounds):
    """Masked importance sampling: the weight p_old / p_engine, or 0 if it is outside the bounds."""

    def __call__(self, ratio: Tensor) -> Tensor:
        return torch.where((self.low <= ratio) & (ratio <= self.high), ratio, 0)
