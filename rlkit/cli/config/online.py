from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import rlkit
from rlkit.cli.config.collector import CollectorConfig
from rlkit.cli.config.learner import LearnerConfig
from rlkit.cli.config.tasks import HeldOut
from rlkit.errors import InputError


@dataclass(kw_only=True)
class OnlineConfig(LearnerConfig, CollectorConfig):
    aggregation: Literal["token_mean", "sequence_mean", "group_mean", "constant"] = "token_mean"
    """How token losses are averaged: over tokens, per episode, per prompt, or divided by max_completion_length."""
    engine_correction: Literal["truncate", "mask", "none"] = "truncate"
    """Importance sampling for off-policy rollouts: each token's loss is weighted by p_learner / p_engine. A weight
    outside the bounds is truncated (TIS) or masked to 0."""
    engine_correction_max: float = 3.0
    """The upper bound on the importance weight."""
    engine_correction_min: float = 0.0
    """The lower bound on the importance weight."""
    entropy_coef: float = 0.0
    """The weight of the entropy bonus."""
    router_aux_loss_coef: float = 0.0
    """The weight of a mixture of experts' load-balancing loss."""
    mask_truncated_completions: bool = False
    """Leave episodes that were truncated at the length limit out of the loss."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "entropy_coef", "router_aux_loss_coef")
        self.at_least(1, "engine_correction_max")
        self.fractions("engine_correction_min")
        bounds = ("engine_correction_max", "engine_correction_min")
        self.only_with(self.engine_correction != "none", "--engine_correction truncate or mask", *bounds)

    def build_tasks(self) -> tuple[rlkit.Tasks, HeldOut]:
        tasks, held_out = super().build_tasks()
        rows = getattr(tasks, "size", None)
        # An env that deals its own problems has one empty row.
        self.count_steps(None if rows == 1 and not self.data else rows, self.prompts_per_step)
        return tasks, held_out

    def same_tokens(self, policy: rlkit.Policy, other: rlkit.Policy | rlkit.ScalarModel, flag: str) -> None:
        """A second model reads the policy's token ids. It may know further tokens."""
        if not policy.tokenizer.get_vocab().items() <= other.tokenizer.get_vocab().items():
            raise InputError(f"{flag} has another tokenizer than --model. Choose a model of the same family.")

    def loss_settings(self) -> dict[str, Any]:
        """For an ``OnlineObjective``."""
        objectives = rlkit.objectives
        assert self.max_completion_length is not None
        aggregations = {
            "token_mean": objectives.TokenMean(),
            "sequence_mean": objectives.SequenceMean(),
            "group_mean": objectives.GroupMean(),
            "constant": objectives.Constant(self.max_completion_length),
        }
        correction = {"truncate": objectives.Truncated, "mask": objectives.Masked}.get(self.engine_correction)
        return {
            "aggregation": aggregations[self.aggregation],
            "correction": correction(self.engine_correction_max, self.engine_correction_min) if correction else None,
            "entropy_coef": self.entropy_coef,
            "router_aux_loss_coef": self.router_aux_loss_coef,
        }

    def build_transforms(self, reference: rlkit.Reference | rlkit.Policy | None) -> list[rlkit.transforms.Transform]:
        """What comes before the advantages, in order."""
        transforms: list[rlkit.transforms.Transform] = []
        if self.mask_truncated_completions:
            transforms.append(rlkit.transforms.MaskTruncated())
        if reference is not None:
            transforms.append(rlkit.ReferenceLogProb(reference, self.token_budget))
        return transforms
