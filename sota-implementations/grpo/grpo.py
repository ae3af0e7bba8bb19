"""GRPO: sample a group of completions for each prompt, and move towards the better ones."""

from __future__ import annotations

from dataclasses import dataclass

import rlkit
from rlkit.cli.config import CollectorConfig, LearnerConfig


@dataclass(kw_only=True)
class Config(LearnerConfig, CollectorConfig):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_generations < 2:
            raise rlkit.InputError("--num_generations must be at least 2: GRPO compares the completions of a prompt.")


def main(config: Config) -> None:
    tasks, held_out = config.build_tasks()
    with config.build_run() as run:
        policy = config.build_policy()
        collector = config.build_collector(tasks, policy)
        advantage = rlkit.GroupAdvantage()
        learner = config.build_learner(rlkit.GRPOLoss(policy))

        for batch in run.steps(policy, collector, config.build_evaluator(held_out, collector), learner=learner):
            run.log(learner.step(advantage(batch)))
