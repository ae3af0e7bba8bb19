"""Evaluate a model: mean reward with a 95% interval, pass@k, and the completions."""

from __future__ import annotations

from dataclasses import dataclass

import rlkit
from rlkit.cli.config import EngineConfig, ModelConfig, RolloutConfig


@dataclass(kw_only=True)
class Config(ModelConfig, RolloutConfig, EngineConfig):
    output_dir: str | None = None
    """For eval.jsonl and the completions; a fresh folder under runs/ by default."""
    num_generations: int = 1
    """Episodes for each prompt. pass@k is reported up to this k."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.only_with(False, "a recipe; here, use --data and --split", "eval_data", "eval_split")
        self.only_with(False, "a recipe; here, use --reward", "eval_reward")

    @property
    def evaluates(self) -> bool:
        return True


def main(config: Config) -> None:
    tasks, held_out = config.build_tasks()
    assert not isinstance(held_out, dict)
    chosen = config.to_evaluate(held_out or tasks)
    with (
        rlkit.Run(config.output_dir, recipe=config.recipe, config=config.as_yaml()) as run,
        config.build_engine(config.build_policy()) as engine,
    ):
        metrics = run.evaluate(rlkit.Evaluator(chosen, engine, **config.rollout_settings()))
        print(*(f"{name}: {value:.4g}" for name, value in metrics.items()), sep="\n")
        print(f"The completions are in {run.folder.path / 'eval'}")
