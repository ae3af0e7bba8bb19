"""On-policy distillation: train the student to match a teacher's probabilities on its own samples."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import rlkit
from rlkit.cli.config import PATH, OnlineConfig

if TYPE_CHECKING:
    from tensordict import TensorDict


@dataclass(kw_only=True)
class Config(OnlineConfig):
    teacher_model: str = field(default="HuggingFaceTB/SmolLM2-360M-Instruct", metadata=PATH)
    """A hub id or a folder. It must have the student's tokenizer."""
    divergence: Literal["sampled", "reverse_kl", "forward_kl"] = "sampled"
    """The reverse KL as estimated from each sampled token, or a KL between the whole next-token distributions."""
    teacher_top_k: int = 0
    """Compare only the teacher's likeliest tokens, with all the others as one; 0 is the whole vocabulary."""

    needs_reward = False
    usual_learning_rate = 5e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        self.only_with(False, "a recipe that learns from rewards", "refills", "curriculum", "min_generations")
        self.at_least(0, "teacher_top_k")
        self.only_with(self.divergence != "sampled", "--divergence reverse_kl or forward_kl", "teacher_top_k")
        corrections = ("engine_correction", "engine_correction_max", "engine_correction_min")
        self.only_with(self.divergence == "sampled", "--divergence sampled", *corrections)

    def memory_settings(self) -> dict[str, Any]:
        return super().memory_settings() | {"teacher": self.teacher_model}

    def build_teacher(self, student: rlkit.Policy) -> rlkit.Policy:
        teacher = rlkit.models.load_frozen(
            self.teacher_model,
            student.device,
            student.dtype,
            **self.values("trust_remote_code", "max_pixels", "processor_kwargs"),
        )
        self.same_tokens(student, teacher, "--teacher_model")
        return teacher

    def build_loss(self, student: rlkit.Policy, teacher: rlkit.Policy) -> rlkit.objectives.Objective:
        settings = self.loss_settings()
        if self.divergence == "sampled":
            return rlkit.DistillLoss(student, **settings)
        del settings["correction"]
        reverse = self.divergence == "reverse_kl"
        return rlkit.objectives.LogitDistillLoss(
            student, teacher, top_k=self.teacher_top_k, reverse=reverse, **settings
        )


def evaluate(
    evaluator: rlkit.Evaluator, student: rlkit.Policy, teacher: rlkit.Policy, config: Config
) -> tuple[dict[str, float], TensorDict]:
    """Adds ``loss``: the mean of log student - log teacher over the sampled tokens, at the training temperature."""
    metrics, batch = evaluator()
    tempered = batch.copy().set("temperature", batch["temperature"].clone().fill_(config.temperature))
    gap = student.log_probs(tempered, config.token_budget) - teacher.log_probs(tempered, config.token_budget)
    known = {name: value for name, value in metrics.items() if not math.isnan(value)}
    return known | {"loss": float(gap[batch["tokens", "sampled"]].mean())}, batch


def main(config: Config) -> None:
    tasks, held_out = config.build_tasks()
    with config.build_run() as run:
        student = config.build_policy()
        teacher = config.build_teacher(student)
        collector = config.build_collector(tasks, student)
        evaluator = config.build_evaluator(held_out, collector)
        evaluation = evaluator and functools.partial(evaluate, evaluator, student, teacher, config)
        transforms = config.build_transforms(teacher if config.divergence == "sampled" else None)
        learner = config.build_learner(config.build_loss(student, teacher))

        for batch in run.steps(student, collector, evaluation, learner=learner):
            for transform in transforms:
                batch = transform(batch)
            run.log(learner.step(batch))
