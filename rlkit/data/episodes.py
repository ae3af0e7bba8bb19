"""Reductions over episodes and groups. An episode may span several rows."""

from __future__ import annotations

import torch
from tensordict import TensorDict
from torch import Tensor

ROLE_STRIDE = 2**40
"""Each role is a group and an episode of its own. The k-th of a task adds k times this to both ids."""


def sum_by(values: Tensor, ids: Tensor) -> Tensor:
    """For each row, the sum of ``values`` over all the rows with its id. ``[N] -> [N]``, differentiable."""
    _, index = ids.to(values.device).unique(return_inverse=True)
    return torch.zeros_like(values).index_add(0, index, values)[index]


def first_rows(batch: TensorDict) -> Tensor:
    """``[N]`` bool, true for one row of each episode: the first in the batch."""
    episodes, index = batch["episode"].unique(return_inverse=True)
    rows = torch.arange(len(batch), device=index.device)
    return torch.zeros_like(episodes).scatter_reduce(0, index, rows, "amin", include_self=False)[index] == rows


def episode_tokens(batch: TensorDict) -> Tensor:
    """``[N]``: the number of sampled tokens in each row's episode."""
    return sum_by(batch["tokens", "sampled"].sum(1), batch["episode"])


def masked_rows(batch: TensorDict) -> Tensor:
    """``[N]`` bool: the batch's ``masked``, or all false if it has none."""
    return batch.get("masked", torch.zeros_like(batch["length"], dtype=torch.bool))


def group_rewards(batch: TensorDict) -> dict[int, list[float]]:
    """For every group, the reward of each of its episodes that was scored."""
    scored = first_rows(batch) & batch["reward"].isfinite()
    rewards: dict[int, list[float]] = {group: [] for group in batch["group"].tolist()}
    for group, reward in zip(batch["group"][scored].tolist(), batch["reward"][scored].tolist(), strict=True):
        rewards[group].append(reward)
    return rewards
