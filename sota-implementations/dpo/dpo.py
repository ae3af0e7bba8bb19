"""DPO: train on preference pairs, to prefer each chosen reply more than the reference model does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import rlkit
from rlkit.cli.config import ChatConfig


@dataclass(kw_only=True)
class Config(ChatConfig):
    beta: float = 0.1
    """DPO's beta. The higher it is, the closer the policy stays to the reference model."""
    loss_type: Literal["sigmoid", "hinge", "ipo"] = "sigmoid"
    """DPO, SLiC or IPO."""

    pairs = True
    usual_learning_rate = 5e-7

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1e-12, "beta")

    def memory_settings(self) -> dict[str, Any]:
        return super().memory_settings() | {"reference": True}


def main(config: Config) -> None:
    pairs, held_out = config.build_conversations()
    with config.build_run() as run:
        policy = config.build_policy()
        collector = config.build_collector(pairs, policy)
        reference = rlkit.Reference(policy)
        score = rlkit.ReferenceLogProb(reference, config.token_budget)
        loss = rlkit.DPOLoss(policy, beta=config.beta, loss_type=config.loss_type)
        learner = config.build_learner(loss)
        evaluator = config.build_evaluator(held_out, loss, score)

        for batch in run.steps(policy, collector, evaluator, learner=learner, reference=reference):
            run.log(learner.step(score(batch)))
