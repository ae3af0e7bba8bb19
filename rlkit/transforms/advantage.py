"""Advantages from episode rewards, against a baseline from the episode's group.

An episode counts once, however many rows it has. One that was not scored gets 0, and is left out of the baseline.
Apply these to whole groups: before any filter or buffer.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, get_args

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.data import first_rows, masked_rows, sum_by
from rlkit.data.batch import Key
from rlkit.errors import InputError
from rlkit.transforms.transform import Transform

EPSILON = 1e-4
"""Added to a standard deviation before dividing by it."""

Scale = Literal["group", "batch", "mean", "none"]


class GroupAdvantage(Transform):
    """GRPO's advantage: (reward - group mean) / (sample standard deviation + 1e-4), on every sampled token.

    Args:
        scale: Whose rewards give the standard deviation. ``"mean"`` divides by the group's mean reward (MaxRL), and
            ``"none"`` does not divide (Dr. GRPO).
    """

    in_keys: Sequence[Key] = ("reward", "group", "episode", ("tokens", "sampled"))
    out_keys = (("tokens", "advantage"),)

    def __init__(self, scale: Scale = "group") -> None:
        super().__init__()
        if scale not in get_args(Scale):
            raise InputError(f'The scale is "group", "batch", "mean" or "none", not {scale!r}.')
        self.scale = scale

    def transform(self, batch: TensorDict) -> TensorDict:
        group = batch["group"]
        # Failures may also leave one episode in each group. Only groups of one number their episodes as themselves.
        if group.any() and torch.equal(batch["episode"], group):
            name = type(self).__name__
            raise InputError(f"{name} compares the episodes of a group, so num_generations must be at least 2.")
        advantage = self._advantage(batch, first_rows(batch), group)
        batch["tokens", "advantage"] = advantage.float()[:, None] * batch["tokens", "sampled"]
        return batch

    def against_baseline(self, difference: Tensor, count: Tensor) -> Tensor:
        """Reward - baseline, given reward - group mean and the number of scored episodes in the group."""
        return difference

    def _advantage(self, batch: TensorDict, first: Tensor, group: Tensor) -> Tensor:
        reward = batch["reward"]
        difference, divisor, count = _centre(reward, first, group)
        if self.scale == "batch":
            _, divisor, _ = _centre(reward, first, torch.zeros_like(group))
        elif self.scale == "mean":
            if (reward < 0).any():
                raise InputError("Dividing by the mean reward needs rewards of 0 or more. Shift them, or scale by std.")
            divisor = reward.nan_to_num(0, 0) - difference
        advantage = self.against_baseline(difference, count)
        return advantage if self.scale == "none" else advantage / (divisor + EPSILON)


class LeaveOneOutAdvantage(GroupAdvantage):
    """RLOO's advantage: reward - mean of the group's other episodes."""

    def __init__(self, scale: Scale = "none") -> None:
        super().__init__(scale)

    def against_baseline(self, difference: Tensor, count: Tensor) -> Tensor:
        return difference * count / (count - 1).clamp(min=1)


class PerRewardAdvantage(GroupAdvantage):
    """GDPO's advantage: normalises each of ``rewards`` in its group, and then their weighted sum over the batch.

    A reward with a wide range then cannot drown the others. Shaping changes only ``reward``, and so has no effect.

    Args:
        weights: By the reward's name; 1 for any that is not named.
    """

    in_keys = (*GroupAdvantage.in_keys, "rewards")

    def __init__(self, weights: Mapping[str, float] | None = None) -> None:
        super().__init__()
        self.weights = dict(weights or {})

    def _advantage(self, batch: TensorDict, first: Tensor, group: Tensor) -> Tensor:
        total = batch["reward"].double() * 0  # NaN where an episode was not scored.
        for name, values in batch["rewards"].items():
            difference, deviation, _ = _centre(values + total * 0, first, group)
            total = total + self.weights.get(name, 1.0) * difference / (deviation + EPSILON)
        # Each group's mean is 0 already. Taking off the batch's would leave rounding on groups that have no signal.
        return total.nan_to_num() / (_centre(total, first, torch.zeros_like(group))[1] + EPSILON)


class MaskZeroAdvantage(Transform):
    """Masks the groups in which no token has an advantage, so that the loss's mean does not count them."""

    in_keys = ("group", ("tokens", "advantage"))
    out_keys = ("masked",)

    def transform(self, batch: TensorDict) -> TensorDict:
        idle = sum_by(batch["tokens", "advantage"].any(1).long(), batch["group"]) == 0
        return batch.set("masked", idle | masked_rows(batch))


def _centre(reward: Tensor, first: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Among the scored episodes with each row's id: its distance from their mean, their deviation and their number."""
    scored = reward.isfinite()
    # Sums of equal fp32 values are exact in fp64, so a constant group gets exactly 0.
    reward, counted = torch.where(scored, reward.float(), 0).double(), (scored & first).double()
    count = sum_by(counted, ids)
    difference = (reward - sum_by(reward * counted, ids) / count.clamp(min=1)) * scored
    return difference, (sum_by(difference.square() * counted, ids) / (count - 1).clamp(min=1)).sqrt(), count
