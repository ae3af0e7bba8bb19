"""Supervised fine-tuning: train on a dataset of conversations, with loss on the assistant's turns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import rlkit
from rlkit.cli.config import ChatConfig


@dataclass(kw_only=True)
class Config(ChatConfig):
    demonstrations: Literal["arithmetic", "calculator"] = "arithmetic"
    """Without --data: the built-in task whose solved episodes are generated."""

    usual_learning_rate = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        self.only_with(not self.data, "generated data, not with --data", "demonstrations")

    def generated(self, split: str) -> list[dict[str, Any]]:
        if self.demonstrations == "arithmetic":
            return super().generated(split)
        rows = list(rlkit.envs.calculator_demonstrations(1024, self.seed))
        return rows[32:] if split == "train" else rows[:32]


def main(config: Config) -> None:
    conversations, held_out = config.build_conversations()
    with config.build_run() as run:
        policy = config.build_policy()
        collector = config.build_collector(conversations, policy)
        loss = rlkit.SFTLoss(policy)
        learner = config.build_learner(loss)

        for batch in run.steps(policy, collector, config.build_evaluator(held_out, loss), learner=learner):
            run.log(learner.step(batch))
