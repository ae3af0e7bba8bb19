"""PPO: a policy and its critic."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.errors import InputError
from rlkit.models import Policy, ScalarModel, ValueHead
from rlkit.objectives.grpo import GRPOLoss
from rlkit.objectives.online import Pass, PerToken, check_weights
from rlkit.objectives.trust_regions import Clip


class PPOLoss(GRPOLoss):
    """``GRPOLoss`` with a symmetric clip by default, plus half the critic's squared error.

    Reads ``advantage``, ``value`` and ``value_target`` under ``"tokens"``: apply ``CriticValue`` and ``GAE`` first.

    Args:
        policy: What is trained.
        critic: A ``ValueHead`` on the policy, which costs no second pass, or a ``ScalarModel``.
        vf_coef: The weight of the value loss.
        cliprange_value: The clipping range of the value loss; ``None`` turns value clipping off.
        critic_learning_rate: By default 1e-4 for a head, and 1e-5 for a model. The critic's gradient has its own clip.
        settings: Those of ``GRPOLoss``.
    """

    in_keys = (("tokens", "value"), ("tokens", "value_target"), ("tokens", "advantage"))
    splits_episodes = True

    def __init__(
        self,
        policy: Policy,
        critic: ValueHead | ScalarModel,
        *,
        vf_coef: float = 0.1,
        cliprange_value: float | None = 0.2,
        critic_learning_rate: float | None = None,
        **settings: Any,
    ) -> None:
        settings.setdefault("trust_region", Clip(0.2, 0.2))
        super().__init__(policy, **settings)
        check_weights(vf_coef=vf_coef, cliprange_value=cliprange_value, critic_learning_rate=critic_learning_rate)
        if isinstance(critic, ValueHead) and critic.backbone is not policy.backbone:
            raise InputError("The value head belongs to another policy. Make it with ValueHead(policy).")
        if critic_learning_rate is None:
            critic_learning_rate = 1e-4 if isinstance(critic, ValueHead) else 1e-5
        self.critic, self.critic_learning_rate = critic, critic_learning_rate
        self.vf_coef, self.cliprange_value = vf_coef, cliprange_value

    def terms(self, run: Pass) -> tuple[PerToken, PerToken]:
        losses, metrics = super().terms(run)
        old, target = run.tokens["value"], run.tokens["value_target"]
        if isinstance(self.critic, ValueHead):
            value = self.critic.read(run.scores.states, run.tokens["sampled"])
        else:
            value = self.critic.values(run.batch).to(old.device)
        error = loss = (value - target).square()
        if self.cliprange_value is not None:
            bounded = value.clamp(old - self.cliprange_value, old + self.cliprange_value)
            loss = torch.maximum(error, (bounded - target).square())
        metrics |= {"critic/value": value, "critic/squared_error": error, "critic/clip_ratio": loss > error}
        return losses | {"loss_critic": self.vf_coef * loss / 2}, metrics

    def needs_gradient(self, batch: TensorDict) -> Tensor:
        return batch["loss_weight"] != 0 if self.vf_coef else super().needs_gradient(batch)

    def parameter_groups(self) -> list[dict[str, Any]]:
        policy, critic = ([w for w in part.parameters() if w.requires_grad] for part in (self.model, self.critic))
        return [{"params": policy}, {"params": critic, "lr": self.critic_learning_rate, "name": "critic"}]
