"""A reward model from preference pairs."""

from __future__ import annotations

from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import logsigmoid

from rlkit.errors import InputError
from rlkit.models import ScalarModel
from rlkit.objectives.pairs import PairObjective, pair_rows


class BradleyTerryLoss(PairObjective):
    """-log sigmoid(chosen score - rejected score), with each score read at its row's last token.

    Args:
        model: What is trained.
        center_rewards_coefficient: The weight of (chosen score + rejected score)², which keeps scores near 0.
    """

    in_keys = ("reward",)

    def __init__(self, model: ScalarModel, *, center_rewards_coefficient: float = 0.0) -> None:
        super().__init__(model)
        if not center_rewards_coefficient >= 0:
            raise InputError(f"center_rewards_coefficient must be 0 or more, not {center_rewards_coefficient}.")
        self.center_rewards_coefficient = center_rewards_coefficient

    def losses(self, batch: TensorDict) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        if len(batch["episode"].unique()) < len(batch):
            raise InputError("A reward model reads an episode as one row. Use ConversationCollector(whole_texts=True).")
        chosen, rejected = pair_rows(batch)
        scores = self.model(batch)
        margin, both = scores[chosen] - scores[rejected], scores[chosen] + scores[rejected]
        pair_losses = -logsigmoid(margin) + self.center_rewards_coefficient * both.square()
        metrics = {"accuracy": margin > 0, "margin": margin, "mean_reward": both / 2}
        return {"loss_objective": pair_losses @ batch["loss_weight"][chosen].to(scores.device)}, metrics
