"""Advantages that differ from token to token. Time runs over an episode's sampled tokens, through all its rows."""

from __future__ import annotations

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.data import masked_rows
from rlkit.errors import InputError
from rlkit.transforms.advantage import EPSILON
from rlkit.transforms.token_rewards import REWARD_KEYS, token_rewards
from rlkit.transforms.transform import Transform


class GAE(Transform):
    """Generalised advantage estimation. The value after an episode's last token is 0, even if it was truncated.

    An episode that was not scored has no target to learn from, so it is ``masked``.

    Args:
        gamma: The discount for each sampled token.
        lam: From 0 (one step, then the critic) to 1 (the whole return).
        whiten: Give the advantages mean 0 and standard deviation 1 over the batch. The targets are not changed.
    """

    in_keys = (("tokens", "value"), *REWARD_KEYS)
    out_keys = (("tokens", "advantage"), ("tokens", "value_target"), "masked")

    def __init__(self, gamma: float = 1.0, lam: float = 0.95, whiten: bool = True) -> None:
        super().__init__()
        self.gamma, self.lam, self.whiten = _fraction("gamma", gamma), _fraction("lam", lam), whiten

    def transform(self, batch: TensorDict) -> TensorDict:
        timeline, value = _Timeline(batch), batch["tokens", "value"]
        values = timeline.gather(value)
        errors = timeline.gather(token_rewards(batch)) - values
        errors[:, :-1] += self.gamma * values[:, 1:]
        advantage = timeline.scatter(_discounted_sums(errors, self.gamma * self.lam))
        batch["masked"] = ~batch["reward"].isfinite() | masked_rows(batch)
        batch["tokens", "value_target"] = advantage + value
        batch["tokens", "advantage"] = _whitened(advantage, batch) if self.whiten else advantage * _counted(batch)
        return batch


class BatchAdvantage(Transform):
    """REINFORCE++: each token's return, with mean 0 and standard deviation 1 over the batch. It needs no groups."""

    in_keys = REWARD_KEYS
    out_keys = (("tokens", "advantage"),)

    def __init__(self, gamma: float = 1.0) -> None:
        super().__init__()
        self.gamma = _fraction("gamma", gamma)

    def transform(self, batch: TensorDict) -> TensorDict:
        timeline = _Timeline(batch)
        returns = timeline.scatter(_discounted_sums(timeline.gather(token_rewards(batch)), self.gamma))
        return batch.set(("tokens", "advantage"), _whitened(returns, batch))


class _Timeline:
    """Moves token fields between ``[N, T]`` and ``[episodes, sampled tokens]``, which is padded with 0."""

    def __init__(self, batch: TensorDict) -> None:
        order = batch["part"].argsort(stable=True)
        self.order = order[batch["episode"][order].argsort(stable=True)]
        self.sampled = batch["tokens", "sampled"][self.order]
        episodes, index = batch["episode"][self.order].unique_consecutive(return_inverse=True)
        sizes = torch.zeros_like(episodes).index_add_(0, index, self.sampled.sum(1))
        self.filled = torch.arange(int(sizes.max()) if len(sizes) else 0, device=sizes.device) < sizes[:, None]
        self.source, self.target = (mask.flatten().nonzero()[:, 0] for mask in (self.sampled, self.filled))
        if len(episodes) < len(batch) and (turn := batch.get(("tokens", "turn"), None)) is not None:
            # Rows may take turns: an agent goes on in its first row after a sub-agent's.
            time = index[:, None] * (int(turn.max()) + 1) + turn[self.order]
            self.source = self.source[time.take(self.source).argsort(stable=True)]

    def gather(self, field: Tensor) -> Tensor:
        return _moved(field[self.order], self.source, self.target, self.filled.shape)

    def scatter(self, steps: Tensor) -> Tensor:
        return _moved(steps, self.target, self.source, self.sampled.shape)[self.order.argsort()]


def _moved(values: Tensor, source: Tensor, target: Tensor, shape: torch.Size) -> Tensor:
    return values.new_zeros(shape).put_(target, values.take(source))


def _discounted_sums(steps: Tensor, discount: float) -> Tensor:
    sums = steps.T.contiguous()
    for t in reversed(range(len(sums) - 1)):
        sums[t].add_(sums[t + 1], alpha=discount)
    return sums.T.contiguous()


def _counted(batch: TensorDict) -> Tensor:
    """The tokens that will carry a loss."""
    rows = batch["reward"].isfinite() & ~masked_rows(batch)
    return batch["tokens", "sampled"] & rows[:, None]


def _whitened(advantage: Tensor, batch: TensorDict) -> Tensor:
    counted = _counted(batch)
    values = advantage[counted].double()  # in which the mean of equal fp32 values is exact
    if len(values) < 2:
        return torch.zeros_like(advantage)
    return torch.where(counted, (advantage - values.mean().float()) / (values.std().float() + EPSILON), 0)


def _fraction(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise InputError(f"{name} must be from 0 to 1, not {value}.")
    return value
