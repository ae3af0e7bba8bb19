"""GRPO: sample a group of completions for each prompt, and move towards the better ones."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import rlkit
from rlkit.cli.config import PolicyGradientConfig


@dataclass(kw_only=True)
class Config(PolicyGradientConfig):
    baseline: Literal["group", "leave_one_out", "batch"] = "group"
    """The mean reward of the group, of its other episodes (RLOO), or the batch's mean return (REINFORCE++)."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Divide advantages by the standard deviation of these rewards."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.only_with(self.baseline != "batch", "--baseline group or leave_one_out", "scale_rewards")
        if self.num_generations < 2 and self.baseline != "batch":
            raise rlkit.InputError("--num_generations must be at least 2: GRPO compares the completions of a prompt.")

    def build_advantage(self) -> rlkit.transforms.Transform:
        if self.baseline == "batch":
            return rlkit.transforms.BatchAdvantage()
        kind = rlkit.GroupAdvantage if self.baseline == "group" else rlkit.transforms.LeaveOneOutAdvantage
        return kind(self.scale_rewards)


def main(config: Config) -> None:
    tasks, held_out = config.build_tasks()
    with config.build_run() as run:
        policy = config.build_policy()
        reference = config.build_reference(policy)
        collector = config.build_collector(tasks, policy)
        evaluator = config.build_evaluator(held_out, collector)
        transforms = [*config.build_transforms(reference), config.build_advantage()]
        learner = config.build_learner(rlkit.GRPOLoss(policy, **config.loss_settings()))

        for batch in run.steps(policy, collector, evaluator, learner=learner, reference=reference):
            for transform in transforms:
                batch = transform(batch)
            run.log(learner.step(batch))
