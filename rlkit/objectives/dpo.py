"""Direct preference optimisation (Rafailov et al., 2023)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import logsigmoid

from rlkit.data import episode_tokens, sum_by
from rlkit.data.batch import EXPERTS
from rlkit.errors import InputError
from rlkit.models import Policy
from rlkit.objectives.pairs import PairObjective, pair_rows

_LOSSES: dict[str, Callable[[Tensor, float], Tensor]] = {
    "sigmoid": lambda gap, beta: -logsigmoid(beta * gap),
    "hinge": lambda gap, beta: (1 - beta * gap).relu(),
    "ipo": lambda gap, beta: (gap - 1 / (2 * beta)).square(),
}


class DPOLoss(PairObjective):
    """Direct preference optimisation: a loss on log (policy / reference) of the chosen minus the rejected episode.

    Reads ``("tokens", "ref_log_prob")``, so the reference is run once however many updates a batch serves.

    Args:
        policy: What is trained.
        beta: The higher, the closer the policy stays to the reference.
        loss_type: ``"sigmoid"`` is DPO, ``"hinge"`` SLiC, and ``"ipo"`` IPO, on log-ratios per token.
    """

    in_keys = (("tokens", "ref_log_prob"), "reward")

    def __init__(
        self, policy: Policy, *, beta: float = 0.1, loss_type: Literal["sigmoid", "hinge", "ipo"] = "sigmoid"
    ) -> None:
        super().__init__(policy)
        if not beta > 0 or loss_type not in _LOSSES:
            raise InputError(f"beta must be above 0, and loss_type one of {', '.join(_LOSSES)}: {beta}, {loss_type}.")
        self.beta, self.loss_type = beta, loss_type

    def losses(self, batch: TensorDict) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        chosen, rejected = pair_rows(batch)
        scores = self.model(batch.exclude(EXPERTS))
        device = scores.log_prob.device
        sampled, reference = (batch["tokens", name].to(device) for name in ("sampled", "ref_log_prob"))
        log_ratio = sum_by((scores.log_prob - reference).where(sampled, 0).sum(1), batch["episode"])
        score = log_ratio / episode_tokens(batch).to(device).clamp(min=1) if self.loss_type == "ipo" else log_ratio
        pair_losses = _LOSSES[self.loss_type](score[chosen] - score[rejected], self.beta)
        reward, log_prob = self.beta * log_ratio, sum_by(scores.log_prob.sum(1), batch["episode"])
        metrics = {
            "rewards/accuracies": reward[chosen] > reward[rejected],
            "rewards/margins": reward[chosen] - reward[rejected],
            "rewards/chosen": reward[chosen],
            "rewards/rejected": reward[rejected],
            "logps/chosen": log_prob[chosen],
            "logps/rejected": log_prob[rejected],
            "entropy": scores.entropy[sampled],
        }
        return {"loss_objective": pair_losses @ batch["loss_weight"][chosen].to(device)}, metrics
