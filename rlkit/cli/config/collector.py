from __future__ import annotations

import functools
import os
from dataclasses import dataclass, field
from typing import Any, Literal

import rlkit
from rlkit.cli.config.engine import EngineConfig
from rlkit.cli.config.rollout import RolloutConfig
from rlkit.cli.config.tasks import HeldOut
from rlkit.errors import InputError


@dataclass(kw_only=True)
class CollectorConfig(RolloutConfig, EngineConfig):
    prompts_per_step: int = 8
    """Prompts in each step, over all GPUs. The batch size is this times num_generations."""
    refills: int = 0
    """DAPO's dynamic sampling: the most extra rounds of sampling, to replace groups whose rewards are all equal."""
    min_generations: int | None = None
    """Sample this many rollouts of a prompt first, and the rest of num_generations only if their rewards differ."""
    curriculum: Literal["none", "difficulty"] = "none"
    """With difficulty, prompts that were always or never solved in earlier epochs are drawn less often."""
    curriculum_min_probability: float = 0.05
    """The lowest probability with which the curriculum draws a prompt in an epoch."""
    max_staleness: int = 0
    """Async RL: generate rollouts ahead of the learner, with weights up to this many steps old. 0 is synchronous."""
    ray_workers: int = 0
    """Generate rollouts on this many Ray actors, each with its own engine."""
    ray_address: str | None = None
    """An existing Ray cluster, as host:port or auto. By default, one is started on this machine."""
    ray_resources: dict[str, float] = field(default_factory=dict)
    """Resources of each Ray worker, such as {CPU: 4, GPU: 0.5}. By default 1 CPU, and 1 GPU if the learner has one."""
    ray_max_restarts: int = 3
    """How often in a row a Ray worker may be restarted without finishing any work."""
    worker_timeout: float = 600.0
    """Seconds without an answer after which a Ray worker, or an async engine, counts as hung."""
    eval_num_generations: int = 1
    """Rollouts per prompt in evaluation. pass@k is reported up to this k."""
    eval_temperature: float | None = None
    """The sampling temperature in evaluation; 0 is greedy. By default, that of training."""
    eval_max_completion_length: int | None = None
    """The most generated tokens per episode in evaluation. By default, that of training."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "prompts_per_step", "eval_num_generations", "eval_max_completion_length")
        self.at_least(0, "refills", "eval_temperature", "max_staleness", "ray_workers", "ray_max_restarts")
        self.at_least(1e-3, "worker_timeout")
        if self.min_generations is not None and not 2 <= self.min_generations <= self.num_generations:
            raise InputError(f"--min_generations must be from 2 to --num_generations, {self.num_generations}.")
        self.fractions("curriculum_min_probability")
        self.only_with(self.curriculum != "none", "--curriculum difficulty", "curriculum_min_probability")
        self.only_with(self.ray_workers, "--ray_workers", "ray_address", "ray_resources", "ray_max_restarts")
        self.only_with(self.ray_workers or self.max_staleness, "--ray_workers or --max_staleness", "worker_timeout")
        if self.temperature == 0:
            raise InputError("--temperature must be above 0: greedy samples have nothing to learn from.")
        self.only_with_held_out("eval_reward", "eval_num_generations", "eval_temperature", "eval_max_completion_length")
        if "LOCAL_RANK" in os.environ and self.ray_workers:
            raise InputError("Under torchrun, --ray_workers does not work. To sample on other GPUs, use servers.")

    def collector_settings(self) -> dict[str, Any]:
        """For the collector that the flags ask for: ``Collector``, ``AsyncCollector`` or ``RayCollector``."""
        settings = self.rollout_settings() | self.values("prompts_per_step", "refills", "min_generations")
        if self.ray_workers or self.max_staleness:
            settings |= {"max_staleness": self.max_staleness, "timeout": self.worker_timeout}
        if count := self.ray_workers:
            settings |= {
                "workers": count,
                "make_engine": [functools.partial(self.build_engine, index=i, count=count) for i in range(count)],
                "address": self.ray_address,
                "resources": self.ray_resources,
                "max_restarts": self.ray_max_restarts,
            }
        return settings

    def memory_settings(self) -> dict[str, Any]:
        settings = {
            "prompts": self.prompts_per_step,
            "rows_per_prompt": self.num_generations,
            "completion_length": self.max_completion_length,
            "engine": None if self.ray_workers or self.engine.endswith("-server") else self.engine,
            "engine_memory_gb": self.engine_memory_gb,
            "overlaps": bool(self.max_staleness),
        }
        prompt = {"prompt_length": self.max_prompt_length} if self.max_prompt_length else {}
        return super().memory_settings() | settings | prompt

    def with_curriculum(self, tasks: rlkit.tasks.TaskSource) -> rlkit.tasks.TaskSource:
        if self.curriculum == "none":
            return tasks
        return rlkit.tasks.DifficultyCurriculum(tasks, self.curriculum_min_probability, self.seed)

    def build_collector(self, tasks: rlkit.tasks.TaskSource, policy: rlkit.Policy) -> rlkit.Collector:
        tasks = self.with_curriculum(tasks)
        if self.ray_workers:
            return rlkit.RayCollector(tasks, policy, **self.collector_settings())
        kind = rlkit.AsyncCollector if self.max_staleness else rlkit.Collector
        return kind(tasks, self.build_engine(policy), **self.collector_settings())

    def build_evaluator(self, tasks: HeldOut, collector: rlkit.Collector) -> rlkit.training.Evaluate | None:
        own = {
            name: getattr(self, f"eval_{name}") for name in ("num_generations", "temperature", "max_completion_length")
        }
        settings = self.rollout_settings() | {name: value for name, value in own.items() if value is not None}
        return self.evaluator_for(
            tasks, lambda one: rlkit.Evaluator(self.to_evaluate(one), collector.engine, **settings)
        )
