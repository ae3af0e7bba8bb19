"""What the losses on a policy's own samples share."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.errors import InputError
from rlkit.models import Policy, Scores
from rlkit.models.forward.passes import score_rows
from rlkit.objectives.aggregation import Aggregation
from rlkit.objectives.corrections import Correction, Truncated
from rlkit.objectives.objective import Objective
from rlkit.objectives.router import experts_per_token, router_losses

PerToken = dict[str, Tensor]
"""``[N, T]`` by name. Only the values of sampled tokens count."""

_TRUNCATED = Truncated()


@dataclass(frozen=True)
class Pass:
    """A forward pass over some rows. All but ``batch`` is on the policy's device.

    Attributes:
        batch: The rows.
        scores: The policy's, with their gradient.
        tokens: The batch's token fields.
        log_ratio: ``[N, T]``, log of current / old. Without ``old_log_prob``, old is this very pass, detached.
        correction: ``[N, T]``, the importance weight p_old / p_engine after its bounds; 1 without ``engine_log_prob``.
    """

    batch: TensorDict
    scores: Scores
    tokens: TensorDict
    log_ratio: Tensor
    correction: Tensor


class OnlineObjective(Objective):
    """The base of online RL losses: runs one forward pass, and adds the regularisers to a subclass's ``terms``.

    Args:
        policy: What is trained.
        aggregation: How token losses are averaged, in every term. ``TokenMean()`` by default.
        correction: Importance sampling for off-policy rollouts: ``Truncated``, ``Masked`` or ``None``.
        beta: The weight of KL(policy || reference) at each sampled token. It needs ``("tokens", "ref_log_prob")``.
        entropy_coef: The weight of the entropy bonus.
        router_aux_loss_coef: The weight of a mixture of experts' load-balancing loss.
    """

    splits_episodes = True

    def __init__(
        self,
        policy: Policy,
        *,
        aggregation: Aggregation | None = None,
        correction: Correction | None = _TRUNCATED,
        beta: float = 0.0,
        entropy_coef: float = 0.0,
        router_aux_loss_coef: float = 0.0,
    ) -> None:
        super().__init__(policy, aggregation)
        check_weights(beta=beta, entropy_coef=entropy_coef, router_aux_loss_coef=router_aux_loss_coef)
        self.correction, self.beta = correction, beta
        self.entropy_coef, self.router_aux_loss_coef = entropy_coef, router_aux_loss_coef
        self._top_k = experts_per_token(policy.causal_lm) if router_aux_loss_coef else 0
        if router_aux_loss_coef:  # Its load is the episode's.
            self.splits_episodes = False
        if beta:
            self.in_keys = (*self.in_keys, ("tokens", "ref_log_prob"))

    def terms(self, run: Pass) -> tuple[PerToken, PerToken]:
        """The method's own token losses, under ``loss_*`` names, and its metrics."""
        return {}, {}

    def losses(self, batch: TensorDict) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        scores = self._score(batch)
        log_prob = scores.log_prob
        tokens = batch["tokens"].to(log_prob.device, non_blocking=False)
        old = tokens.get("old_log_prob", log_prob.detach())
        correction, metrics = torch.ones_like(old), {"entropy": scores.entropy}
        if (engine := tokens.get("engine_log_prob", None)) is not None:
            metrics |= {f"sampling/sampling_logp_difference/{x}": (old - engine).abs() for x in ("mean", "max")}
            if self.correction is not None:
                correction = self.correction((old - engine).exp())
                metrics |= {f"sampling/importance_sampling_ratio/{x}": correction for x in ("min", "mean", "max")}
        run = Pass(batch, scores, tokens, log_prob - old, correction)
        losses, own_metrics = self.terms(run)
        if (reference := tokens.get("ref_log_prob", None)) is not None:
            ratio, gap = run.log_ratio.exp(), reference - log_prob
            metrics["kl"] = ratio * (gap.expm1() - gap)
            if self.beta:
                # The same, multiplied out so that a large gap leaves no rounding in the gradient.
                # Without the ratio, the gradient would be that of KL(reference || policy).
                kl = (reference - old).exp() - ratio * (gap + 1)
                losses["loss_kl"] = self.beta * correction * kl
        if self.entropy_coef:
            losses["loss_entropy"] = -self.entropy_coef * scores.entropy
        if self.router_aux_loss_coef:
            metrics["aux_loss"] = router_losses(scores.states, batch, self._top_k)
            losses["loss_router"] = self.router_aux_loss_coef * metrics["aux_loss"]
        return (
            {name: self.add_up(values, batch) for name, values in losses.items()},
            {name: values[tokens["sampled"]] for name, values in (metrics | own_metrics).items()},
        )

    def before_updates(self, batch: TensorDict, token_budget: int | None) -> TensorDict:
        if batch.get(("tokens", "old_log_prob"), None) is None:
            # In the passes that the update will make: in bfloat16, any others would give a ratio that is not 1.
            backbone, learns = self.model.backbone, self.learning_rows(batch)
            old = score_rows(
                lambda x: [self._score(x).log_prob], batch, backbone, token_budget, 1, self.pass_unit, learns
            )
            batch["tokens", "old_log_prob"] = old[0]
        return batch

    def _score(self, batch: TensorDict, **options: Any) -> Scores:
        return self.model(batch, **options | ({"output_router_logits": True} if self.router_aux_loss_coef else {}))

    def _has_signal(self, batch: TensorDict) -> Tensor:
        """``[N]``, for a policy gradient: whether a row has an advantage, or a regulariser acts on it."""
        return batch["tokens", "advantage"].any(1) | bool(self.beta or self.entropy_coef or self.router_aux_loss_coef)


def check_weights(**weights: float | None) -> None:
    for name, value in weights.items():
        if value is not None and not 0 <= value < math.inf:
            raise InputError(f"{name} must be 0 or more, not {value}.")
