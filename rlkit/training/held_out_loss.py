"""An objective's value on held-out rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from tensordict import TensorDict

from rlkit.models.forward.micro_batches import micro_batches
from rlkit.objectives import Objective
from rlkit.training.totals import Totals, reduced


class HeldOutLoss:
    """Takes the place of an ``Evaluator`` where nothing is sampled.

    Args:
        objective: The loss, with its model.
        batch: All the held-out rows, with the keys that the objective reads. Given as several batches of whole
            groups, each of similar lengths, they are not padded to the longest row.
        token_budget: The most distinct tokens in one pass.
        counts: Reported beside the metrics, such as how many rows were skipped.
    """

    def __init__(
        self,
        objective: Objective,
        batch: TensorDict | Sequence[TensorDict],
        token_budget: int | None = None,
        counts: Mapping[str, float] | None = None,
    ) -> None:
        self.objective, self.token_budget = objective, token_budget
        self.batches = [objective.weigh(batch)] if isinstance(batch, TensorDict) else _weighed(objective, batch)
        self.counts = {"prompts": sum(len(one["group"].unique()) for one in self.batches), **(counts or {})}

    @torch.no_grad()
    def __call__(self) -> tuple[dict[str, float], None]:
        """The loss and the objective's metrics, as a learner reports them."""
        objective, totals = self.objective, Totals()
        for batch in self.batches:
            for _, part, _ in micro_batches(batch, objective.model.backbone, self.token_budget, objective.unit):
                totals.add(objective(part))
        return reduced(totals.values(over_ranks=False)) | self.counts, None


def _weighed(objective: Objective, batches: Sequence[TensorDict]) -> list[TensorDict]:
    """With the weights that the rows would have in one batch. Aggregations only count a row's sampled tokens."""
    counted = [
        batch.exclude("tokens").set(("tokens", "sampled"), batch["tokens", "sampled"].sum(1, keepdim=True))
        for batch in batches
    ]
    weights = objective.weigh(torch.cat(counted))["loss_weight"].split([len(batch) for batch in batches])
    return [batch.exclude("loss_weight").set("loss_weight", own) for batch, own in zip(batches, weights, strict=True)]
