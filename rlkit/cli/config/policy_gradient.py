from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any, Literal

import rlkit
from rlkit.cli.config.online import OnlineConfig
from rlkit.errors import InputError

logger = logging.getLogger(__name__)

_OF_LATER_UPDATES = ("trust_region", "epsilon", "delta", "cispo_", "sapo_")
"""How the flags start that act only once the ratio current / old has left 1."""


@dataclass(kw_only=True)
class PolicyGradientConfig(OnlineConfig):
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """The probability ratio p_current / p_old: per token, or its geometric mean over the episode (GSPO)."""
    trust_region: Literal["clip", "cispo", "sapo"] = "clip"
    """PPO's clipping, CISPO or SAPO. They differ only with --mini_batches or --num_iterations above 1."""
    epsilon: float = 0.2
    """The ratio is clipped below at 1 - epsilon."""
    epsilon_high: float = 0.28
    """The ratio is clipped above at 1 + epsilon_high (DAPO's clip-higher)."""
    delta: float | None = None
    """The dual clip: an upper bound on the ratio for negative advantages."""
    cispo_cap: float = 5.0
    """CISPO's upper bound on the ratio."""
    sapo_temperature_pos: float = 1.0
    """SAPO's temperature for positive advantages."""
    sapo_temperature_neg: float = 1.05
    """SAPO's temperature for negative advantages."""
    beta: float = 0.0
    """The coefficient of the KL penalty against the starting model. At 0, no reference model is built."""
    kl_in: Literal["loss", "reward"] = "loss"
    """Whether the KL penalty is a term of the loss, or is subtracted from the reward."""
    overlong_length: float | None = None
    """DAPO's soft length penalty rises over this many tokens before max_completion_length. A value below 1 is a
    fraction of that limit."""
    overlong_penalty: float = 1.0
    """The size of the soft length penalty at max_completion_length."""
    truncation_penalty: float = 0.0
    """Subtracted from the reward of each episode that was truncated at the length limit."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "epsilon", "epsilon_high", "beta", "truncation_penalty", "overlong_penalty")
        self.at_least(1, "cispo_cap")
        self.at_least(1e-6, "overlong_length")
        self.only_with(self.overlong_length, "--overlong_length", "overlong_penalty")
        self.at_least(1 + self.epsilon_high + 1e-9, "delta")
        self.at_least(1e-6, "sapo_temperature_pos", "sapo_temperature_neg")
        self.only_with(self.trust_region == "clip", "--trust_region clip", "epsilon", "epsilon_high", "delta")
        self.only_with(self.trust_region == "cispo", "--trust_region cispo", "cispo_cap")
        temperatures = ("sapo_temperature_pos", "sapo_temperature_neg")
        self.only_with(self.trust_region == "sapo", "--trust_region sapo", *temperatures)
        self.only_with(self.beta, "--beta above 0", "kl_in")
        if (self.overlong_length or 0) > (self.max_completion_length or 0):
            raise InputError(
                f"--overlong_length must be at most --max_completion_length, {self.max_completion_length}."
            )
        idle = [f"--{name}" for name in self.given() if name.startswith(_OF_LATER_UPDATES)]
        if idle and self.mini_batches * self.num_iterations == 1:
            logger.warning(
                "With one update for each batch the ratio is always 1, so %s will have no effect. "
                "For more updates, raise --mini_batches or --num_iterations.",
                " and ".join(idle),
            )

    def loss_settings(self) -> dict[str, Any]:
        """For ``GRPOLoss`` and ``PPOLoss``."""
        trust_regions = {
            "clip": rlkit.objectives.Clip(self.epsilon, self.epsilon_high, self.delta),
            "cispo": rlkit.objectives.CISPO(self.cispo_cap),
            "sapo": rlkit.objectives.SAPO(self.sapo_temperature_pos, self.sapo_temperature_neg),
        }
        return super().loss_settings() | {
            "ratio": self.importance_sampling_level,
            "trust_region": trust_regions[self.trust_region],
            "beta": self.beta if self.kl_in == "loss" else 0.0,
        }

    def memory_settings(self) -> dict[str, Any]:
        return super().memory_settings() | {"reference": bool(self.beta)}

    def build_reference(self, policy: rlkit.Policy) -> rlkit.Reference | None:
        return rlkit.Reference(policy) if self.beta else None

    def build_transforms(self, reference: rlkit.Reference | rlkit.Policy | None) -> list[rlkit.transforms.Transform]:
        transforms = super().build_transforms(reference)
        if self.overlong_length and self.max_completion_length:
            limit, soft = self.max_completion_length, self.overlong_length
            tokens = max(1, round(soft * limit if soft < 1 else soft))
            transforms.append(rlkit.transforms.OverlongPenalty(limit, tokens, self.overlong_penalty))
        if self.truncation_penalty:
            transforms.append(rlkit.transforms.TruncationPenalty(self.truncation_penalty))
        if self.kl_in == "reward":
            transforms.append(rlkit.transforms.KLPenalty(self.beta))
        return transforms
