"""Filters. They keep or drop whole episodes."""

from __future__ import annotations

import math

import torch
from tensordict import TensorDict

from rlkit.data import first_rows, masked_rows
from rlkit.errors import InputError
from rlkit.transforms.transform import Transform


class TopK(Transform):
    """Keeps the ``k`` episodes of each group with the highest rewards; of equal ones, those with the lowest ids.

    An episode that was not scored, or is ``masked``, is never kept. The result may have no rows.

    Args:
        k: Episodes for each group.
        min_reward: Keep only episodes with at least this reward.
    """

    in_keys = ("reward", "group", "episode")

    def __init__(self, k: int, min_reward: float | None = None) -> None:
        super().__init__()
        if k < 1:
            raise InputError(f"TopK keeps at least 1 episode of a group, not {k}.")
        self.k, self.min_reward = k, -math.inf if min_reward is None else min_reward

    def transform(self, batch: TensorDict) -> TensorDict:
        reward, group, episode = batch["reward"], batch["group"], batch["episode"]
        eligible = reward.isfinite() & (reward >= self.min_reward) & ~masked_rows(batch)
        rows = (first_rows(batch) & eligible).nonzero()[:, 0]
        for key in (episode, -reward, group):
            rows = rows[key[rows].argsort(stable=True)]
        rank = torch.arange(len(rows), device=rows.device) - torch.searchsorted(group[rows], group[rows])
        return batch[torch.isin(episode, episode[rows[rank < self.k]])]
