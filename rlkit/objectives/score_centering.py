"""Score centering: a policy gradient that does not drift towards the engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.data.batch import Key
from rlkit.models import Scores
from rlkit.models.forward.truncation import cuts, kept_tokens
from rlkit.models.policy import sampling_of
from rlkit.objectives.online import Pass, PerToken
from rlkit.objectives.reinforce import Reinforce


class ScoreCenteringLoss(Reinforce):
    """REINFORCE, less the expected score under the engine: with equal advantages, the expected gradient is then 0.

    It reads the engine's likeliest tokens at each position, so collect with ``top_log_probs``. The engine's other
    tokens are taken to share their probability as the policy's do. Arguments are those of ``OnlineObjective``.
    """

    in_keys: Sequence[Key] = (*Reinforce.in_keys, ("tokens", "engine_top_id"), ("tokens", "engine_top_log_prob"))
    splits_episodes = True

    def terms(self, run: Pass) -> tuple[PerToken, PerToken]:
        assert run.scores.from_logits is not None
        centred = run.correction * run.scores.log_prob - run.scores.from_logits
        return {"loss_objective": -run.tokens["advantage"] * centred}, {}

    def _score(self, batch: TensorDict, **options: Any) -> Scores:
        sampled = batch["tokens", "sampled"]
        ids, top = (batch["tokens", f"engine_top_{x}"][sampled].to(self.model.device) for x in ("id", "log_prob"))
        sampling = sampling_of(batch)[sampled.nonzero()[:, 0]].to(self.model.device)
        sampling[:, 0] = 1  # The logits come tempered.

        def expected_score(logits: Tensor, tokens: slice) -> Tensor:
            if cuts(sampling):
                logits = logits.where(kept_tokens(logits, sampling[tokens]), -1e30)
            log_p = logits.log_softmax(1).gather(1, ids[tokens].long())
            p, q = log_p.detach().exp(), top[tokens].exp()
            # The policy's own expected score is 0, so the tail's is minus the head's, scaled by the tail's weight.
            p_tail, q_tail = ((1 - x.sum(1, keepdim=True)).clamp(min=1e-6) for x in (p, q))
            weight = self._mass(p, q) - self._mass(p_tail, q_tail) / p_tail * p
            return torch.where(p > 0, weight * log_p, 0).sum(1)

        return super()._score(batch, from_logits=expected_score)

    def _mass(self, p: Tensor, q: Tensor) -> Tensor:
        """The engine's probability times the importance weight."""
        return q if self.correction is None else q * self.correction(p / q.clamp(min=1e-30))
