"""Evaluate a model: mean reward with a 95% interval, accuracy, pass@k, and the completions."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import rlkit
from rlkit.cli.config import PATH, EngineConfig, ModelConfig, RolloutConfig
from rlkit.cli.config.data import NamedFiles, named_sets


@dataclass(kw_only=True)
class Config(ModelConfig, RolloutConfig, EngineConfig):
    data: NamedFiles = field(default=None, metadata=PATH)
    """Files, a glob, a folder or a hub id. For several sets, each with its own metrics: name=file name=file."""
    output_dir: str | None = None
    """The folder for eval.jsonl and the completions; a new one under runs/ by default."""
    num_generations: int = 1
    """Rollouts per prompt. pass@k is reported up to this k."""

    def __post_init__(self) -> None:
        self.data = named_sets(self.data, "--data")
        super().__post_init__()
        self.only_with(False, "a recipe; here, use --data and --split", "eval_data", "eval_split")
        self.only_with(False, "a recipe; here, use --reward", "eval_reward")

    @property
    def evaluates(self) -> bool:
        return True

    def tasks_of(self, source: Any) -> Any:
        split = self.split or (rlkit.tasks.held_out_split(source) if source and not self.env else None)
        tasks, held_out = replace(self, data=source, split=split).build_tasks()
        assert not isinstance(held_out, dict)
        return self.to_evaluate(held_out or tasks)


def main(config: Config) -> None:
    if isinstance(config.data, dict):
        chosen = {name: config.tasks_of(source) for name, source in config.data.items()}
    else:
        chosen = config.tasks_of(config.data)
    with (
        rlkit.Run(config.output_dir, recipe=config.recipe, config=config.as_yaml()) as run,
        config.build_engine(config.build_policy()) as engine,
    ):
        evaluator = config.evaluator_for(chosen, lambda one: rlkit.Evaluator(one, engine, **config.rollout_settings()))
        assert evaluator is not None
        metrics = run.evaluate(evaluator, engine.policy.tokenizer)
        print(*(f"{name}: {value:.4g}" for name, value in metrics.items()), sep="\n")
        print(f"The completions are in {run.folder.path / 'eval'}")
