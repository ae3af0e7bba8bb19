"""A token's loss, from its probability ratio and its advantage."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Clip:
    """PPO's trust region: once a ratio has left the interval in the direction of its advantage, learning stops."""

    epsilon: float = 0.2
    epsilon_high: float = 0.28

    def __call__(self, ratio: Tensor, advantage: Tensor) -> Tensor:
        bounded = ratio.clamp(1 - self.epsilon, 1 + self.epsilon_high)
        return torch.maximum(-advantage * ratio, -advantage * bounded)

    def clipped(self, ratio: Tensor, advantage: Tensor) -> tuple[Tensor, Tensor]:
        """Where the lower bound acts, and where the upper one does."""
        return (ratio < 1 - self.epsilon) & (advantage < 0), (ratio > 1 + self.epsilon_high) & (advantage > 0)
