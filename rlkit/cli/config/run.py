from __future__ import annotations

import math
import os
from dataclasses import dataclass, field
from typing import Any

import rlkit
from rlkit.cli.config.base import ONCE, BaseConfig
from rlkit.errors import InputError
from rlkit.run_folder import RunFolder


@dataclass(kw_only=True)
class RunConfig(BaseConfig):
    output_dir: str | None = None
    """The run's folder; a fresh one under runs/ by default."""
    max_steps: int = field(default=100, metadata={"unsets": {"num_train_epochs": None}})
    """How many steps to train. A step is one batch with all its optimiser updates. -1 with --num_train_epochs."""
    num_train_epochs: float | None = field(default=None, metadata={"unsets": {"max_steps": -1}})
    """Epochs over the data, instead of --max_steps: epochs x rows / prompts_per_step steps, rounded up."""
    eval_steps: int | None = None
    """Evaluate every this many steps, as well as at the start and the end, and keep the best model."""
    save_steps: int = 50
    """Save a checkpoint every this many steps, after the last step, and when stopped. 0 saves none."""
    save_minutes: float = 10.0
    """Also save when this many minutes have passed without a checkpoint. 0 turns that off."""
    save_total_limit: int = 2
    """How many of the latest checkpoints to keep, in addition to the best."""
    resume: bool = field(default=False, metadata=ONCE)
    """Resume the run in output_dir if there is one, and otherwise start it."""
    report_to: list[str] = field(default_factory=list)
    """Experiment trackers to log to: tensorboard, wandb, trackio, mlflow or none."""
    merge_lora: bool = False
    """Export the merged model instead of the LoRA adapter."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_train_epochs is None:
            self.at_least(1, "max_steps")
        elif self.max_steps != -1:
            raise InputError("--max_steps and --num_train_epochs both set the run's length. Give one of them.")
        self.at_least(1e-9, "num_train_epochs")
        self.at_least(1, "eval_steps", "save_total_limit")
        self.at_least(0, "save_steps", "save_minutes")
        self.only_with(self.save_steps, "checkpoints (--save_steps above 0)", "save_total_limit", "save_minutes")
        self.only_with(self.output_dir, "--output_dir", "resume")

    def count_steps(self, rows: int | None, rows_per_step: int) -> None:
        """Turn ``num_train_epochs`` into ``max_steps``, which is then what the run saves."""
        if self.num_train_epochs is None:
            return
        if not rows:
            raise InputError("--num_train_epochs needs data with a known number of rows. Use --max_steps.")
        self.max_steps = max(1, math.ceil(round(self.num_train_epochs * rows / rows_per_step, 9)))
        self.num_train_epochs = None

    def check_place(self) -> None:
        if self.output_dir and os.environ.get("RANK", "0") == "0":
            RunFolder(self.output_dir, self.recipe).check(self.resume)

    def run_settings(self) -> dict[str, Any]:
        """For ``Run``."""
        saving = self.values("save_steps", "save_minutes", "save_total_limit", "resume", "merge_lora")
        inputs = {"config": self.as_yaml(), "fixed_inputs": self.fixed_inputs(), "code_files": self.code_files()}
        return self.values("eval_steps", "report_to", "recipe") | saving | inputs

    def build_run(self) -> rlkit.Run:
        return rlkit.Run(self.output_dir, self.max_steps, **self.run_settings())
