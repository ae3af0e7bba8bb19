"""GRPO: sample a group of completions for each prompt, and reinforce those that beat its mean reward."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import rlkit
from rlkit.cli.config import PolicyGradientConfig


@dataclass(kw_only=True)
class Config(PolicyGradientConfig):
    objective: Literal["grpo", "dppo_tv", "dppo_kl", "score_centering"] = "grpo"
    """A trust region on the ratio, DPPO's on a token's probability (total variation or KL), or score centering."""
    dppo_threshold: float | None = None
    """The divergence past which DPPO masks a token: 0.15 for dppo_tv and 0.05 for dppo_kl by default."""
    top_log_probs: int = 32
    """For score centering: how many of its likeliest tokens the engine reports at each position."""
    baseline: Literal["group", "leave_one_out", "batch"] = "group"
    """The advantage's baseline: the group's mean reward, leave-one-out (RLOO), or the batch's mean (REINFORCE++)."""
    scale_rewards: Literal["group", "batch", "mean", "none"] = "group"
    """Divide advantages by the standard deviation of the group's or the batch's rewards, or by the group's mean."""
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = "sum_then_normalize"
    """With normalize_then_sum (GDPO), each reward is normalised in its group before they are added."""
    mask_zero_advantage: bool = False
    """Leave groups whose rewards are all equal out of the loss's denominator."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1e-9, "dppo_threshold")
        self.only_with(self.objective.startswith("dppo"), "--objective dppo_tv or dppo_kl", "dppo_threshold")
        self.at_least(1, "top_log_probs")
        self.only_with(self.objective == "score_centering", "--objective score_centering", "top_log_probs")
        ratio = ("trust_region", "importance_sampling_level", "epsilon", "epsilon_high", "delta")
        self.only_with(self.objective == "grpo", "--objective grpo", *ratio)
        self.only_with(self.baseline != "batch", "--baseline group or leave_one_out", "scale_rewards")
        penalties = ("overlong_length", "truncation_penalty", "kl_in")
        self.only_with(
            self.scale_rewards != "mean", "rewards that may be negative: not --scale_rewards mean", *penalties
        )
        summed = self.multi_objective_aggregation == "sum_then_normalize"
        self.only_with(summed, "sum_then_normalize", "baseline", "scale_rewards", *penalties)
        if self.num_generations < 2 and self.baseline != "batch":
            raise rlkit.InputError("--num_generations must be at least 2: GRPO compares the completions of a prompt.")

    def collector_settings(self) -> dict[str, Any]:
        own = self.values("top_log_probs") if self.objective == "score_centering" else {}
        return super().collector_settings() | own


def main(config: Config) -> None:
    tasks, held_out = config.build_tasks()  # rlkit.Tasks: prompts, with their rewards and any env.
    config.seed_generators()
    with rlkit.Run(config.output_dir, config.max_steps, **config.run_settings()) as run:
        config.plan_memory()
        policy = rlkit.Policy.from_pretrained(config.model, **config.model_settings())
        reference = rlkit.Reference(policy) if config.beta else None
        collector = make_collector(config, config.with_curriculum(tasks), policy)
        evaluator = config.build_evaluator(held_out, collector)  # An rlkit.Evaluator on the collector's engine.
        transforms = [*config.build_transforms(reference), make_advantage(config, tasks)]  # Penalties and the KL first.
        transforms += [rlkit.transforms.MaskZeroAdvantage()] * config.mask_zero_advantage
        learner = rlkit.Learner(make_loss(config, policy), **config.learner_settings())

        for batch in run.steps(policy, collector, evaluator, learner=learner, reference=reference):
            for transform in transforms:
                batch = transform(batch)
            run.log(learner.step(batch))


def make_collector(config: Config, tasks: rlkit.tasks.TaskSource, policy: rlkit.Policy) -> rlkit.Collector:
    """An engine samples tokens. A collector plays episodes on it, scores them, and yields them as batches."""
    if config.ray_workers:  # Each worker makes an engine of its own.
        return rlkit.RayCollector(tasks, policy, **config.collector_settings())
    if config.engine == "local":
        engine = rlkit.LocalEngine(policy, config.memory_budget, routing_replay=config.routing_replay)
    else:  # VLLMEngine, VLLMServerEngine or SGLangServerEngine.
        engine = config.build_engine(policy)
    if config.max_staleness:  # It samples while the learner works.
        return rlkit.AsyncCollector(tasks, engine, **config.collector_settings())
    return rlkit.Collector(tasks, engine, **config.collector_settings())


def make_loss(config: Config, policy: rlkit.Policy) -> rlkit.objectives.Objective:
    settings = config.loss_settings()
    if config.objective == "grpo":
        return rlkit.GRPOLoss(policy, **settings)
    del settings["ratio"], settings["trust_region"]
    if config.objective == "score_centering":
        return rlkit.objectives.ScoreCenteringLoss(policy, **settings)
    divergence = "tv" if config.objective == "dppo_tv" else "kl"
    return rlkit.objectives.DPPOLoss(policy, divergence=divergence, threshold=config.dppo_threshold, **settings)


def make_advantage(config: Config, tasks: rlkit.Tasks) -> rlkit.transforms.Transform:
    if config.multi_objective_aggregation == "normalize_then_sum":
        if not isinstance(tasks, rlkit.Tasks):
            raise rlkit.InputError("normalize_then_sum needs one weight for each reward, so it takes no mixture.")
        return rlkit.transforms.PerRewardAdvantage(tasks.rubric and tasks.rubric.weights)
    if config.baseline == "batch":
        return rlkit.transforms.BatchAdvantage()
    if config.baseline == "leave_one_out":
        return rlkit.transforms.LeaveOneOutAdvantage(config.scale_rewards)
    return rlkit.GroupAdvantage(config.scale_rewards)
