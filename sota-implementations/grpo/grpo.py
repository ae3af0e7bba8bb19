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


def main(config: Config) -> None:
    tasks, held_out = config.build_tasks()  # rlkit.Tasks: prompts, with their rewards and any env.
    config.seed_generators()
    with rlkit.Run(config.output_dir, config.max_steps, **config.run_settings()) as run:
        policy = rlkit.Policy.from_pretrained(config.model, **config.model_settings())
        reference = rlkit.Reference(policy) if config.beta else None
        collector = make_collector(config, tasks, policy)
        evaluator = config.build_evaluator(held_out, collector)  # An rlkit.Evaluator on the collector's engine.
        transforms = [*config.build_transforms(reference), make_advantage(config)]  # First, any penalties and the KL.
        learner = rlkit.Learner(rlkit.GRPOLoss(policy, **config.loss_settings()), **config.learner_settings())

        for batch in run.steps(policy, collector, evaluator, learner=learner, reference=reference):
            for transform in transforms:
                batch = transform(batch)
            run.log(learner.step(batch))


def make_collector(config: Config, tasks: rlkit.Tasks, policy: rlkit.Policy) -> rlkit.Collector:
    """An engine samples tokens. A collector plays episodes on it, scores them, and yields them as batches."""
    if config.ray_workers:  # Each worker makes an engine of its own.
        return rlkit.RayCollector(tasks, policy, **config.collector_settings())
    local = config.engine == "local"  # The others are VLLMEngine, VLLMServerEngine and SGLangServerEngine.
    engine = rlkit.LocalEngine(policy, config.memory_budget) if local else config.build_engine(policy)
    if config.max_staleness:  # It samples while the learner works.
        return rlkit.AsyncCollector(tasks, engine, **config.collector_settings())
    return rlkit.Collector(tasks, engine, **config.collector_settings())


def make_advantage(config: Config) -> rlkit.transforms.Transform:
    if config.baseline == "batch":
        return rlkit.transforms.BatchAdvantage()
    if config.baseline == "leave_one_out":
        return rlkit.transforms.LeaveOneOutAdvantage(config.scale_rewards)
    return rlkit.GroupAdvantage(config.scale_rewards)
