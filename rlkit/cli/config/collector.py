from __future__ import annotations

import itertools
from dataclasses import dataclass

import rlkit
from rlkit.cli.config.engine import EngineConfig
from rlkit.cli.config.rollout import RolloutConfig
from rlkit.errors import InputError


@dataclass(kw_only=True)
class CollectorConfig(RolloutConfig, EngineConfig):
    prompts_per_step: int = 8
    """Groups in each batch."""
    refills: int = 0
    """Dynamic sampling: up to this many more rounds replace the groups whose rewards are all equal."""
    eval_prompts: int | None = None
    """Evaluate on only the first so many held-out prompts."""
    eval_num_generations: int = 1
    """Episodes for each held-out prompt."""
    eval_temperature: float | None = None
    """By default that of training; 0 is greedy."""
    eval_max_completion_length: int | None = None
    """By default that of training."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "prompts_per_step", "eval_prompts", "eval_num_generations", "eval_max_completion_length")
        self.at_least(0, "refills", "eval_temperature")
        if self.temperature == 0:
            raise InputError("--temperature must be above 0: greedy samples have nothing to learn from.")
        evaluating = (
            "eval_steps",
            "eval_prompts",
            "eval_num_generations",
            "eval_temperature",
            "eval_max_completion_length",
        )
        self.only_with(self.eval_data or self.eval_split or not self.data, "--eval_data", *evaluating)

    def build_collector(self, tasks: rlkit.envs.TaskSource, policy: rlkit.Policy) -> rlkit.Collector:
        engine = self.build_engine(policy)
        return rlkit.Collector(tasks, engine, self.prompts_per_step, refills=self.refills, **self.rollout_settings())

    def build_evaluator(self, tasks: rlkit.Tasks | None, collector: rlkit.Collector) -> rlkit.Evaluator | None:
        if tasks is None:
            return None
        own = {
            name: getattr(self, f"eval_{name}") for name in ("num_generations", "temperature", "max_completion_length")
        }
        settings = self.rollout_settings() | {name: value for name, value in own.items() if value is not None}
        return rlkit.Evaluator(itertools.islice(tasks, self.eval_prompts), collector.engine, **settings)
