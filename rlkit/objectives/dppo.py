"""Divergence proximal policy optimisation."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor

from rlkit.errors import InputError
from rlkit.models import Policy
from rlkit.objectives.corrections import Truncated
from rlkit.objectives.online import Pass, PerToken
from rlkit.objectives.reinforce import Reinforce
from rlkit.objectives.trust_regions import clip_metrics


class DPPOLoss(Reinforce):
    """A token stops learning once its probability has moved too far from the engine's, in its advantage's direction.

    The distance is between binary distributions: this token, or any other. So a rare token may grow many times, which
    a clip on the ratio would stop.

    Args:
        policy: What is trained.
        divergence: Total variation, or KL(engine || policy).
        threshold: The largest divergence: by default 0.15 for ``"tv"`` and 0.05 for ``"kl"``.
        settings: Those of ``OnlineObjective``. The ``correction`` is ``Truncated(20)`` by default.
    """

    splits_episodes = True

    def __init__(
        self, policy: Policy, *, divergence: Literal["tv", "kl"] = "tv", threshold: float | None = None, **settings: Any
    ) -> None:
        settings.setdefault("correction", Truncated(20.0))
        super().__init__(policy, **settings)
        if divergence not in ("tv", "kl") or not (threshold is None or threshold > 0):
            raise InputError(f'DPPO takes "tv" or "kl" and a threshold above 0, not {divergence!r} and {threshold}.')
        self.divergence, self.threshold = divergence, threshold or {"tv": 0.15, "kl": 0.05}[divergence]

    def terms(self, run: Pass) -> tuple[PerToken, PerToken]:
        advantage, log_prob = run.tokens["advantage"], run.scores.log_prob
        p, q = log_prob.detach().exp(), run.tokens["engine_log_prob"].exp()
        far = ((p - q).abs() if self.divergence == "tv" else _binary_kl(q, p)) > self.threshold
        low, high = far & (p < q) & (advantage < 0), far & (p > q) & (advantage > 0)
        return {"loss_objective": -advantage * run.correction * ~(low | high) * log_prob}, clip_metrics(low, high)


def _binary_kl(q: Tensor, p: Tensor) -> Tensor:
    p = p.clamp(1e-30, 1 - 1e-7)
    return torch.xlogy(q, q / p) + torch.xlogy(1 - q, (1 - q) / (1 - p))
