"""Advantages from episode rewards, against a baseline from the episode's group.

An episode counts once, however many rows it has. One that was not scored gets 0, and is left out of the baseline.
Apply these to whole groups: before any filter or buffer.
"""

from __future__ import annotations

from typing import Literal

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.data import first_rows, sum_by
from rlkit.errors import InputError
from rlkit.transforms.transform import Transform

EPSILON = 1e-4
"""Added to a standard deviation before dividing by it."""

Scale = Literal["group", "batch", "none"]


class GroupAdvantage(Transform):
    """GRPO's advantage: (reward - group mean) / (sample standard deviation + 1e-4), on every sampled token.

    Args:
        scale: Whose rewards give the standard deviation; ``"none"`` does not divide (Dr. GRPO).
    """

    in_keys = ("reward", "group", "episode", ("tokens", "sampled"))
    out_keys = (("tokens", "advantage"),)

    def __init__(self, scale: Scale = "group") -> None:
        super().__init__()
        if scale not in ("group", "batch", "none"):
            raise InputError(f'The scale is "group", "batch" or "none", not {scale!r}.')
        self.scale = scale

    def transform(self, batch: TensorDict) -> TensorDict:
        group, first = batch["group"], first_rows(batch)
        # Failures may also leave one episode in each group. Only groups of one number their episodes as themselves.
        if group.any() and torch.equal(batch["episode"], group):
            name = type(self).__name__
            raise InputError(f"{name} compares the episodes of a group, so num_generations must be at least 2.")
        difference, deviation, count = _centre(batch["reward"], first, group)
        advantage = self.against_baseline(difference, count)
        if self.scale == "batch":
            _, deviation, _ = _centre(batch["reward"], first, torch.zeros_like(group))
        if self.scale != "none":
            advantage = advantage / (deviation + EPSILON)
        batch["tokens", "advantage"] = advantage.float()[:, None] * batch["tokens", "sampled"]
        return batch

    def against_baseline(self, difference: Tensor, count: Tensor) -> Tensor:
        """Reward - baseline, given reward - group mean and the number of scored episodes in the group."""
        return difference


class LeaveOneOutAdvantage(GroupAdvantage):
    """RLOO's advantage: reward - mean of the group's other episodes."""

    def __init__(self, scale: Scale = "none") -> None:
        super().__init__(scale)

    def against_baseline(self, difference: Tensor, count: Tensor) -> Tensor:
        return difference * count / (count - 1).clamp(min=1)


def _centre(reward: Tensor, first: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Among the scored episodes with each row's id: its distance from their mean, their deviation and their number."""
    scored = reward.isfinite()
    # Sums of equal fp32 values are exact in fp64, so a constant group gets exactly 0.
    reward, counted = torch.where(scored, reward.float(), 0).double(), (scored & first).double()
    count = sum_by(counted, ids)
    difference = (reward - sum_by(reward * counted, ids) / count.clamp(min=1)) * scored
    return difference, (sum_by(difference.square() * counted, ids) / (count - 1).clamp(min=1)).sqrt(), count
