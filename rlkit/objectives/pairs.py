"""What losses on preference pairs share."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.data import first_rows, sum_by
from rlkit.data.batch import check_episodes
from rlkit.errors import InputError
from rlkit.objectives.objective import Objective


class PairObjective(Objective):
    """A mean over pairs. A pair is a group of two episodes, of which the one with the higher ``reward`` is chosen.

    A pair with equal rewards, or with an episode that is masked or not scored, weighs nothing and is not counted.
    """

    unit = "group"

    def __init__(self, model: Any) -> None:
        super().__init__(model, _pair_mean)


def pair_rows(batch: TensorDict) -> tuple[Tensor, Tensor]:
    """``[pairs]`` twice: a row of each chosen episode, and of its rejected one. Only pairs that count are listed."""
    chosen, rejected = _sides(batch)
    counts = batch["loss_weight"][chosen] != 0
    return chosen[counts], rejected[counts]


def _sides(batch: TensorDict) -> tuple[Tensor, Tensor]:
    check_episodes(batch, copies=False)
    rows = first_rows(batch).nonzero()[:, 0]
    groups, sizes = batch["group"][rows].unique(return_counts=True)
    if (odd := sizes != 2).any():
        raise InputError(
            f"A pair is a group of 2 episodes, but group {int(groups[odd][0])} has {int(sizes[odd][0])}. "
            "Use Conversations(pairs=True), or num_generations=2."
        )
    one, other = rows[batch["group"][rows].argsort(stable=True)].view(-1, 2).unbind(1)
    better = batch["reward"][one] > batch["reward"][other]
    return torch.where(better, one, other), torch.where(better, other, one)


def _pair_mean(batch: TensorDict, counted: Tensor) -> Tensor:
    chosen, rejected = _sides(batch)
    decided = batch["group"][chosen][batch["reward"][chosen] > batch["reward"][rejected]]
    counted = torch.isin(batch["group"], decided) & (sum_by((~counted).long(), batch["group"]) == 0)
    return counted / counted[chosen].sum().clamp(min=1)
