"""Supervised fine-tuning."""

from __future__ import annotations

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.data.batch import EXPERTS
from rlkit.objectives.objective import Objective


class SFTLoss(Objective):
    """The negative log-likelihood of the sampled tokens, by default their mean over the batch.

    It is taken at temperature 1 and over the whole vocabulary, however the rows were drawn.
    """

    splits_episodes = True

    def losses(self, batch: TensorDict) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        plain = batch.exclude("temperature", "sampling").set("temperature", torch.ones_like(batch["temperature"]))
        scores = self.model(plain.exclude(EXPERTS))
        sampled = batch["tokens", "sampled"].to(scores.entropy.device)
        return {"loss_objective": self.add_up(-scores.log_prob, batch)}, {"entropy": scores.entropy[sampled]}
