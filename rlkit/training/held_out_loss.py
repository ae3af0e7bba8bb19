"""An objective's value on held-out rows."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from tensordict import TensorDict

from rlkit.models.micro_batches import micro_batches
from rlkit.objectives import Objective
from rlkit.training.totals import Totals, reduced


class HeldOutLoss:
    """Takes the place of an ``Evaluator`` where nothing is sampled.

    Args:
        objective: The loss, with its model.
        batch: All the held-out rows, with the keys that the objective reads.
        token_budget: The most distinct tokens in one pass.
        counts: Reported beside the metrics, such as how many rows were skipped.
    """

    def __init__(
        self,
        objective: Objective,
        batch: TensorDict,
        token_budget: int | None = None,
        counts: Mapping[str, float] | None = None,
    ) -> None:
        self.objective, self.batch, self.token_budget = objective, objective.weigh(batch), token_budget
        self.counts = {"prompts": len(batch["group"].unique()), **(counts or {})}

    @torch.no_grad()
    def __call__(self) -> tuple[dict[str, float], None]:
        """The loss and the objective's metrics, as a learner reports them."""
        objective, totals = self.objective, Totals()
        for _, part, _ in micro_batches(self.batch, objective.model.backbone, self.token_budget, objective.unit):
            totals.add(objective(part))
        return reduced(totals.values(over_ranks=False)) | self.counts, None
