"""An episode's reward stands in two places: whole in ``reward``, and token by token in ``("tokens", "reward")``."""

from __future__ import annotations

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.data import sum_by
from rlkit.data.batch import check_episodes

REWARD_KEYS = ("reward", "episode", "part", ("tokens", "sampled"))
"""What both functions read."""


def token_rewards(batch: TensorDict) -> Tensor:
    """``[N, T]``, adding up to each episode's ``reward``; 0 for an episode that was not scored.

    ``reward`` decides: whatever the token field lacks of it goes on the episode's last sampled token.
    """
    check_episodes(batch, copies=False)
    sampled, episode, reward = batch["tokens", "sampled"], batch["episode"], batch["reward"]
    scored = reward.isfinite()
    rewards = torch.where(sampled & scored[:, None], batch.get(("tokens", "reward"), 0.0), 0.0)
    episodes, index = episode.unique(return_inverse=True)
    end = batch["part"]
    if len(episodes) < len(batch) and (turn := batch.get(("tokens", "turn"), None)) is not None:
        end = end + turn.amax(1).long() * (end.max() + 1)  # An agent's last turn may be in any of its rows.
    end = torch.where(sampled.any(1), end, -1)
    rows = (scored & (end == torch.zeros_like(end).scatter_reduce(0, index, end, "amax")[index])).nonzero()[:, 0]
    if len(rows):
        last = sampled.shape[1] - 1 - sampled.flip(1).byte().argmax(1)[rows]
        rewards[rows, last] = 0
        rewards[rows, last] = (reward - sum_by(rewards.sum(1), episode))[rows].float()
    return rewards


def set_reward(batch: TensorDict, reward: Tensor) -> TensorDict:
    """Give each episode a new ``reward`` ``[N]``, in both places. The change lands on its last sampled token."""
    batch["reward"] = reward.float()
    batch["tokens", "reward"] = token_rewards(batch)
    return batch
