"""Train a reward model: score the chosen text of each pair above the rejected one (Bradley-Terry)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import rlkit
from rlkit.cli.config import ConversationConfig


@dataclass(kw_only=True)
class Config(ConversationConfig):
    center_rewards_coefficient: float = 0.0
    """The weight of (chosen score + rejected score) squared, which keeps scores near 0."""
    merge_lora: bool = False
    """Has no effect: with --lora_r the export is always merged, since RewardModel loads only full models."""

    pairs = True
    usual_learning_rate = 1e-5

    def __post_init__(self) -> None:
        self.merge_lora |= bool(self.lora_r)
        super().__post_init__()
        self.at_least(0, "center_rewards_coefficient")

    def memory_settings(self) -> dict[str, Any]:
        return super().memory_settings() | {"has_head": False}


def main(config: Config) -> None:
    pairs, held_out = config.build_conversations()
    with config.build_run() as run:
        config.plan_memory()
        model = config.build_scalar_model(config.model)
        collector = config.build_collector(pairs, model)
        loss = rlkit.BradleyTerryLoss(model, center_rewards_coefficient=config.center_rewards_coefficient)
        learner = config.build_learner(loss)

        for batch in run.steps(model, collector, config.build_evaluator(held_out, loss), learner=learner):
            run.log(learner.step(batch))
