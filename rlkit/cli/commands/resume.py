"""Resume a run from its last complete checkpoint, with its saved config."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, field

from rlkit.cli.main import run_script
from rlkit.cli.plugins import import_file
from rlkit.cli.recipes import find_commands
from rlkit.errors import InputError
from rlkit.run_folder import RunFolder


@dataclass(kw_only=True)
class Config:
    folder: str = field(metadata={"positional": True})
    """The run's folder."""
    max_steps: int | None = None
    """Train up to this step, instead of the one that the run was started with."""


def main(config: Config) -> None:
    folder = RunFolder(config.folder)
    if (recipe := folder.saved_recipe()) is None:
        raise InputError(f"{folder.path} holds no run: it has no run.json.")
    if recipe == "eval":
        raise InputError(f"{folder.path} holds an evaluation, which has nothing to resume.")
    flags = ["--config", str(folder.path / "config.yaml"), "--output_dir", str(folder.path), "--resume", "true"]
    if config.max_steps is not None:
        flags += ["--max_steps", str(config.max_steps)]
    if recipe not in (commands := find_commands()):
        raise InputError(
            f"{folder.path} was made by a script of your own ({recipe}). Run that with Run(resume=True) or, "
            f"if it takes rlkit's flags, with: {shlex.join(flags)}"
        )
    run_script(import_file(commands[recipe]), flags)
