from __future__ import annotations

from dataclasses import dataclass

import rlkit
from rlkit.cli.config.base import BaseConfig


@dataclass(kw_only=True)
class RunConfig(BaseConfig):
    output_dir: str | None = None
    """The run's folder; a fresh one under runs/ by default."""
    max_steps: int = 100
    """A step is one round of collection, with all its updates."""
    eval_steps: int | None = None
    """Evaluate this often, beside before the first step and after the last."""
    merge_lora: bool = False
    """Export a whole model in the place of an adapter."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "max_steps", "eval_steps")

    def build_run(self) -> rlkit.Run:
        return rlkit.Run(
            self.output_dir,
            self.max_steps,
            eval_steps=self.eval_steps,
            merge_lora=self.merge_lora,
            recipe=self.recipe,
            config=self.as_yaml(),
        )
