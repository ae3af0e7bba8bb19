"""Advantages from episode rewards and a baseline."""

from __future__ import annotations

import torch
from tensordict import TensorDict

from rlkit.data import first_rows, sum_by
from rlkit.errors import InputError
from rlkit.transforms.transform import Transform


class GroupAdvantage(Transform):
    """GRPO's advantage: (reward - group mean) / (sample standard deviation + 1e-4), on every sampled token.

    An episode counts once, however many rows it has. One that was not scored gets 0, and is left out of the
    baseline. Apply it to whole groups: before any filter or buffer.

    Args:
        scale: Divide by the standard deviation.
    """

    in_keys = ("reward", "group", "episode", ("tokens", "sampled"))
    out_keys = (("tokens", "advantage"),)

    def __init__(self, scale: bool = True) -> None:
        super().__init__()
        self.scale = scale

    def transform(self, batch: TensorDict) -> TensorDict:
        group, first = batch["group"], first_rows(batch)
        if len(batch) and sum_by(first.long(), group).max() < 2:
            raise InputError("GroupAdvantage compares the episodes of a group, so num_generations must be at least 2.")
        scored = batch["reward"].isfinite()
        # Sums of equal fp32 values are exact in fp64, so a constant group gets exactly 0.
        reward, counted = torch.where(scored, batch["reward"].float(), 0).double(), (scored & first).double()
        count = sum_by(counted, group)
        advantage = (reward - sum_by(reward * counted, group) / count.clamp(min=1)) * scored
        if self.scale:
            advantage /= (sum_by(advantage.square() * counted, group) / (count - 1).clamp(min=1)).sqrt() + 1e-4
        batch["tokens", "advantage"] = advantage.float()[:, None] * batch["tokens", "sampled"]
        return batch
