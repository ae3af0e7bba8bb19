"""How token losses become one number: each gives the weight ``[N]`` of a row's tokens."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tensordict import TensorDict
from torch import Tensor

from rlkit.data import episode_tokens, first_rows, sum_by
from rlkit.errors import InputError

Aggregation = Callable[[TensorDict, Tensor], Tensor]
"""Takes the whole batch of an optimiser step, and the rows that count."""


@dataclass(frozen=True)
class TokenMean:
    """Token-level loss: the mean over all the sampled tokens of the batch (DAPO)."""

    def __call__(self, batch: TensorDict, counted: Tensor) -> Tensor:
        return counted / batch["tokens", "sampled"][counted].sum().clamp(min=1)


@dataclass(frozen=True)
class SequenceMean:
    """Sequence-level loss: the mean over each episode's tokens, and then over episodes (GRPO, GSPO)."""

    def __call__(self, batch: TensorDict, counted: Tensor) -> Tensor:
        return counted / ((first_rows(batch) & counted).sum() * episode_tokens(batch)).clamp(min=1)


@dataclass(frozen=True)
class Constant:
    """An episode's sum is divided by a fixed length, usually ``max_completion_length`` (Dr. GRPO)."""

    length: int

    def __post_init__(self) -> None:
        if not self.length > 0:
            raise InputError(f"The constant length must be above 0, not {self.length}.")

    def __call__(self, batch: TensorDict, counted: Tensor) -> Tensor:
        return counted / ((first_rows(batch) & counted).sum() * self.length).clamp(min=1)


@dataclass(frozen=True)
class GroupMean:
    """Prompt-level loss: the mean over each group's tokens, and then over groups (ScaleRL)."""

    def __call__(self, batch: TensorDict, counted: Tensor) -> Tensor:
        tokens = sum_by(batch["tokens", "sampled"].sum(1) * counted, batch["group"])
        return counted / (len(batch["group"][counted].unique()) * tokens).clamp(min=1)
