from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from rlkit.cli.config.base import PATH, BaseConfig


@dataclass(kw_only=True)
class DataConfig(BaseConfig):
    data: str | None = field(default=None, metadata=PATH)
    """A JSONL, JSON, CSV, TSV or Parquet file, or a hub id. By default the problems are generated."""
    split: str | None = None
    """The split of a hub dataset."""
    eval_data: str | None = field(default=None, metadata=PATH)
    """Held-out rows, in the same form."""
    eval_split: str | None = None
    """The held-out split of a hub dataset."""
    eval_prompts: int | None = None
    """Evaluate on only the first so many rows."""
    prompt_column: str | None = None
    """By default the first of prompt, question and problem."""
    columns: dict[str, str] = field(default_factory=dict)
    """New names for columns, as {old: new}."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "eval_prompts")
        self.only_with(self.data, "--data", "split", "eval_split")
        self.only_with(self.data or self.eval_data, "--data", "prompt_column", "columns")

    @property
    def held_out_data(self) -> str | None:
        """The file or hub id of the held-out rows."""
        return self.eval_data or (self.data if self.eval_split else None)

    def only_with_held_out(self, *names: str) -> None:
        """Generated problems come with held-out ones; ``--data`` does not."""
        self.only_with(self.held_out_data or not self.data, "--eval_data", "eval_steps", "eval_prompts", *names)

    def data_settings(self) -> dict[str, Any]:
        """For ``Tasks`` and ``Conversations``."""
        return self.values("prompt_column", "columns", "seed")
