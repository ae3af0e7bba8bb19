"""An objective's value on held-out rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.models.micro_batches import micro_batches
from rlkit.objectives import Objective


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
        """``loss``, and the mean of each of the objective's metrics but its extremes."""
        objective, loss = self.objective, 0.0
        values: dict[str, list[Tensor]] = defaultdict(list)
        for _, part, _ in micro_batches(self.batch, objective.model.backbone, self.token_budget, objective.unit):
            output = objective(part)
            loss += sum(float(term) for name, term in output.items() if name.startswith("loss_"))
            for name, part_values in output["metrics"].items():
                if not name.endswith(("/min", "/max")):
                    values[name].append(part_values)
        means = {name: float(torch.cat(parts).double().mean()) for name, parts in values.items()}
        return {"loss": loss, **means, **self.counts}, None
