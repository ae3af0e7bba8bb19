"""A token's loss, from its probability ratio, its advantage and its log-prob."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rlkit.errors import InputError

TrustRegion = Callable[[Tensor, Tensor, Tensor], Tensor]
"""If it also has ``clipped``, as ``Clip`` does, the shares of clipped tokens are logged."""


@dataclass(frozen=True)
class Clip:
    """PPO's trust region: once a ratio has left the interval in the direction of its advantage, learning stops.

    With ``delta`` (the dual clip), it also stops for a negative advantage whose ratio is above ``delta``.
    """

    epsilon: float = 0.2
    epsilon_high: float = 0.28
    delta: float | None = None

    def __post_init__(self) -> None:
        if not (self.epsilon >= 0 and self.epsilon_high >= 0):
            raise InputError(f"epsilon and epsilon_high must be 0 or more, not {self.epsilon} and {self.epsilon_high}.")
        if self.delta is not None and not self.delta > 1 + self.epsilon_high:
            raise InputError(f"delta must be above 1 + epsilon_high, not {self.delta}.")

    def __call__(self, ratio: Tensor, advantage: Tensor, log_prob: Tensor) -> Tensor:
        bounded = ratio.clamp(1 - self.epsilon, 1 + self.epsilon_high)
        capped = ratio if self.delta is None else ratio.clamp(max=self.delta)
        return torch.maximum(-advantage * capped, -advantage * bounded)

    def clipped(self, ratio: Tensor, advantage: Tensor) -> tuple[Tensor, Tensor]:
        """Where the lower bound acts, and where the upper one does."""
        return (ratio < 1 - self.epsilon) & (advantage < 0), (ratio > 1 + self.epsilon_high) & (advantage > 0)


@dataclass(frozen=True)
class CISPO:
    """REINFORCE, weighted by the ratio. The weight is capped and detached, so every token keeps a gradient."""

    cap: float = 5.0

    def __post_init__(self) -> None:
        if not self.cap >= 1:
            raise InputError(f"CISPO's cap is the highest ratio, so it must be at least 1, not {self.cap}.")

    def __call__(self, ratio: Tensor, advantage: Tensor, log_prob: Tensor) -> Tensor:
        return -ratio.detach().clamp(max=self.cap) * advantage * log_prob

    def clipped(self, ratio: Tensor, advantage: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(ratio, dtype=torch.bool), (ratio > self.cap) & (advantage != 0)


@dataclass(frozen=True)
class SAPO:
    """A sigmoid gate in the place of a clip. Its slope is 1 at a ratio of 1; a higher temperature narrows it."""

    temperature_pos: float = 1.0
    temperature_neg: float = 1.05

    def __post_init__(self) -> None:
        if not (self.temperature_pos > 0 and self.temperature_neg > 0):
            raise InputError(f"The temperatures of {self} must be above 0.")

    def __call__(self, ratio: Tensor, advantage: Tensor, log_prob: Tensor) -> Tensor:
        temperature = torch.where(advantage > 0, self.temperature_pos, self.temperature_neg)
        return -advantage * torch.sigmoid(temperature * (ratio - 1)) * 4 / temperature


def clip_metrics(low: Tensor, high: Tensor) -> dict[str, Tensor]:
    """The metrics of the tokens that the lower and the upper bound stopped."""
    return {"clip_ratio/low_mean": low, "clip_ratio/high_mean": high, "clip_ratio/region_mean": low | high}
