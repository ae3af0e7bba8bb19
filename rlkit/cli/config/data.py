from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import rlkit
from rlkit.cli.config.base import PATH, BaseConfig, names_files
from rlkit.errors import InputError

T = TypeVar("T")

# The parser gives a list of words. ``__post_init__`` makes it None, one source, several files, or those by name.
if TYPE_CHECKING:
    Files = Any
    NamedFiles = Any
else:
    Files = list[str]
    NamedFiles = list[str | dict[str, str | list[str]]]


@dataclass(kw_only=True)
class DataConfig(BaseConfig):
    data: Files = field(default=None, metadata=PATH)
    """Files (JSONL, JSON, CSV, TSV, XLSX, Parquet, Arrow; also .gz), a glob, a folder or a hub id. By default the
    problems are generated."""
    split: str | None = None
    """The split of a hub dataset or a folder, or the sheet of a workbook."""
    eval_data: NamedFiles = field(default=None, metadata=PATH)
    """The validation set, in any format of --data. For several sets with their own metrics: name=file name=file."""
    eval_split: str | None = None
    """The split to evaluate on: of --eval_data, or else of --data."""
    eval_prompts: int | None = None
    """Evaluate on only this many rows, from the start of each set."""
    prompt_column: str | None = None
    """The column that holds the prompt. By default, the first of prompt, question and problem."""
    columns: dict[str, str] = field(default_factory=dict)
    """New names for columns, as {old: new}. A dotted name, such as reward_model.ground_truth, reads a nested value."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.data, self.eval_data = _one_source(self.data), named_sets(self.eval_data, "--eval_data")
        self.at_least(1, "eval_prompts")
        self.only_with(self.data, "--data", "split")
        self.only_with(self.data or self.eval_data, "--data", "eval_split")
        self.only_with(self.data or self.eval_data, "--data", "prompt_column", "columns")

    @property
    def held_out_data(self) -> Any:
        """The source of the held-out rows, or a dict of sources by name."""
        return self.eval_data or (self.data if self.eval_split else None)

    def read_held_out(self, read: Callable[[Any, str | None], T]) -> T | dict[str, T] | None:
        """``read(source, split)`` of the held-out rows, or of each named set."""

        def one(source: Any) -> T:
            return read(source, self.eval_split or rlkit.tasks.held_out_split(source))

        if isinstance(sources := self.held_out_data, dict):
            return {name: one(source) for name, source in sources.items()}
        return one(sources) if sources else None

    def evaluator_for(
        self, held_out: T | dict[str, T] | None, build: Callable[[T], rlkit.training.Evaluate]
    ) -> rlkit.training.Evaluate | None:
        """One evaluator for all that ``read_held_out`` gave."""
        if isinstance(held_out, dict):
            return rlkit.training.HeldOutSets({name: build(one) for name, one in held_out.items()})
        return None if held_out is None else build(held_out)

    def fixed_inputs(self) -> dict[str, str]:
        read_rows = rlkit.tasks.read_rows
        digests = self.read_held_out(lambda source, split: getattr(read_rows(source, split), "fingerprint", ""))
        if isinstance(digests, dict):
            digests = " ".join(f"{name}={digest}" for name, digest in sorted(digests.items()))
        return super().fixed_inputs() | ({"eval_data": digests} if digests else {})

    def only_with_held_out(self, *names: str) -> None:
        """Generated problems come with held-out ones; ``--data`` does not."""
        self.only_with(self.held_out_data or not self.data, "--eval_data", "eval_steps", "eval_prompts", *names)

    def data_settings(self) -> dict[str, Any]:
        """For ``Tasks`` and ``Conversations``."""
        return self.values("prompt_column", "columns", "seed")


def _one_source(words: Any) -> Any:
    if not isinstance(words, list):
        return words
    if len(words) > 1:  # As paths, so that a mistyped name is never taken for a prompt.
        return [Path(word) for word in words]
    return words[0] if words and words != ["null"] else None


def named_sets(words: Any, flag: str) -> Any:
    """One source or, from ``name=file`` words, a dict of them. A name that is given several times has several files."""
    sets: dict[str, list[Any]] = {}
    for word in words if isinstance(words, list) else [] if words is None else [words]:
        if isinstance(word, str) and (named := re.fullmatch(r"([\w.-]+)=(.+)", word)) and not names_files(word):
            word = {named[1]: named[2]}
        for name, files in (word if isinstance(word, dict) else {"": word}).items():
            sets.setdefault(name, []).extend(files if isinstance(files, list) else [files])
    if "" in sets and len(sets) > 1:
        raise InputError(f"{flag} {sets[''][0]} has no name, and others have. Give each set as name=file.")
    sources = {name: _one_source(files) for name, files in sets.items()}
    return sources.get("", sources or None)
