"""On-policy distillation."""

from __future__ import annotations

from typing import Any

from rlkit.models import Policy
from rlkit.objectives.online import OnlineObjective


class DistillLoss(OnlineObjective):
    """KL(student || teacher) at each token that the student sampled, estimated from that token. It needs no reward.

    Reads the teacher's log-probs from ``("tokens", "ref_log_prob")``: apply ``ReferenceLogProb(teacher)`` first.
    ``settings`` are those of ``OnlineObjective``, but for ``beta``.
    """

    def __init__(self, student: Policy, **settings: Any) -> None:
        super().__init__(student, beta=1.0, **settings)
