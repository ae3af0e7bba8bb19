"""The policy-gradient loss of the GRPO family."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.data import sum_by
from rlkit.data.batch import Key
from rlkit.errors import InputError
from rlkit.models import Policy
from rlkit.objectives.aggregation import Constant, SequenceMean, TokenMean
from rlkit.objectives.online import OnlineObjective, Pass, PerToken
from rlkit.objectives.trust_regions import CISPO, SAPO, Clip, TrustRegion, clip_metrics


class GRPOLoss(OnlineObjective):
    """The clipped policy-gradient loss on p_current / p_old, with truncated importance sampling by p_old / p_engine.

    Reads ``("tokens", "advantage")`` and, if they are there, ``old_log_prob`` and ``engine_log_prob``.

    Args:
        policy: What is trained.
        ratio: Whether the probability ratio is per token, or its geometric mean over the episode (GSPO).
        trust_region: ``Clip()`` by default.
        settings: Those of ``OnlineObjective``: ``aggregation``, ``correction``, ``beta``, ``entropy_coef`` and
            ``router_aux_loss_coef``.
    """

    in_keys: Sequence[Key] = (("tokens", "advantage"),)
    splits_episodes = True

    def __init__(
        self,
        policy: Policy,
        *,
        ratio: Literal["token", "sequence"] = "token",
        trust_region: TrustRegion | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(policy, **settings)
        if ratio not in ("token", "sequence"):
            raise InputError(f'The ratio is "token" or "sequence", not {ratio!r}.')
        self.ratio, self.trust_region = ratio, trust_region or Clip()
        self.splits_episodes &= ratio == "token"

    @classmethod
    def dapo(cls, policy: Policy, **settings: Any) -> Self:
        """DAPO: clip-higher, and a token-level loss."""
        return cls._preset(policy, settings, trust_region=Clip(0.2, 0.28), aggregation=TokenMean())

    @classmethod
    def dr_grpo(cls, policy: Policy, max_completion_length: int, **settings: Any) -> Self:
        """Dr. GRPO: no normalisation by an episode's length. It goes with ``GroupAdvantage(scale="none")``."""
        return cls._preset(policy, settings, trust_region=Clip(0.2, 0.2), aggregation=Constant(max_completion_length))

    @classmethod
    def gspo(cls, policy: Policy, **settings: Any) -> Self:
        """GSPO: the ratio and its clipping are per sequence."""
        return cls._preset(
            policy, settings, ratio="sequence", trust_region=Clip(3e-4, 4e-4), aggregation=SequenceMean()
        )

    @classmethod
    def cispo(cls, policy: Policy, **settings: Any) -> Self:
        """CISPO: the importance weight is clipped, and every token keeps its gradient."""
        return cls._preset(policy, settings, trust_region=CISPO(), aggregation=TokenMean())

    @classmethod
    def sapo(cls, policy: Policy, **settings: Any) -> Self:
        """SAPO: a smooth sigmoid gate instead of clipping."""
        return cls._preset(policy, settings, trust_region=SAPO(), aggregation=SequenceMean())

    @classmethod
    def _preset(cls, policy: Policy, given: dict[str, Any], **preset: Any) -> Self:
        return cls(policy, **preset | given)

    def terms(self, run: Pass) -> tuple[PerToken, PerToken]:
        ratio = (run.log_ratio if self.ratio == "token" else _episode_mean(run)).exp()
        advantage, metrics = run.tokens["advantage"], {}
        if hasattr(self.trust_region, "clipped"):
            metrics = clip_metrics(*self.trust_region.clipped(ratio, advantage))
        return {"loss_objective": run.correction * self.trust_region(ratio, advantage, run.scores.log_prob)}, metrics

    def needs_gradient(self, batch: TensorDict) -> Tensor:
        return super().needs_gradient(batch) & self._has_signal(batch)


def _episode_mean(run: Pass) -> Tensor:
    """The episode's mean log-ratio in value, and each token's own in gradient (GSPO-token).

    Where an episode's tokens share their advantage and weight, the loss has GSPO's gradient. Where they do not,
    each token still learns from its own.
    """
    sampled, episode, log_ratio = run.tokens["sampled"], run.batch["episode"], run.log_ratio.detach()
    total, count = sum_by(torch.where(sampled, log_ratio, 0).sum(1), episode), sum_by(sampled.sum(1), episode)
    return (total / count.clamp(min=1))[:, None] + (run.log_ratio - log_ratio)
