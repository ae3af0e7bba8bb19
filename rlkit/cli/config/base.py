"""What every group of flags can do."""

from __future__ import annotations

import dataclasses
import glob
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import yaml

from rlkit.cli.plugins import as_file
from rlkit.errors import InputError


def _looks_like_path(value: str) -> bool:
    paths = (value, value.rpartition(":")[0])
    return any((os.path.dirname(path) or os.path.splitext(path)[1]) and os.path.exists(path) for path in paths)


def names_files(value: str) -> bool:
    return os.path.exists(value) or (glob.escape(value) != value and any(glob.iglob(value, recursive=True)))


PATH = {"path": names_files}
"""Field metadata: the value may name a file, a folder or a glob. The saved config has it as an absolute path."""
NAME_OR_PATH = {"path": _looks_like_path}
"""The same, or ``file.py:name``. A bare word, such as ``code``, is a name even beside a folder that is so called."""
CODE = NAME_OR_PATH | {"code": True}
"""The same, or ``package.module:name``. The saved config has a module of the working folder as its file."""
ONCE = {"once": True}
"""Field metadata: the flag is about this start of the run, and is not in the saved config."""


@dataclass(kw_only=True)
class BaseConfig:
    seed: int = 0
    """The seed for shuffling the data, for sampling and for initialising new weights."""

    recipe = "run"

    def __post_init__(self) -> None:
        """Each group checks its own flags here, after ``super().__post_init__()``."""
        if not 0 <= self.seed < 2**32:
            raise InputError(f"--seed must be from 0 to {2**32 - 1}, not {self.seed}.")

    def check_place(self) -> None:
        """Refuse, before anything slow is loaded, a place that the command may not write to."""

    def fixed_inputs(self) -> dict[str, str]:
        """A digest, by flag, of each input that a resumed run must find unchanged."""
        return {}

    def code_files(self) -> list[str]:
        """The user's Python files that the flags name."""
        return []

    def memory_settings(self) -> dict[str, Any]:
        """What these flags add to the memory plan's ``Setup``."""
        return {}

    def at_least(self, least: float, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and not least <= value < float("inf"):
                raise InputError(f"--{name} must be at least {least:g}, not {value}.")

    def fractions(self, *names: str) -> None:
        for name in names:
            if not 0 <= getattr(self, name) <= 1:
                raise InputError(f"--{name} must be from 0 to 1, not {getattr(self, name)}.")

    def only_with(self, applies: object, condition: str, *names: str) -> None:
        """A flag that cannot apply is an error. Its default, in the dataclass, does not count as given."""
        for name in () if applies else self.given():
            if name in names:
                raise InputError(f"--{name} applies only with {condition}.")

    def given(self) -> list[str]:
        """The flags that do not have the dataclass's default."""
        return [
            field.name
            for field in dataclasses.fields(self)
            if getattr(self, field.name)
            != (field.default if field.default_factory is dataclasses.MISSING else field.default_factory())
        ]

    def values(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def as_yaml(self) -> str:
        """Every flag, such that ``--config`` repeats the run from any folder."""
        values = dataclasses.asdict(self)
        for field in dataclasses.fields(self):
            if field.metadata.get("code") and (names := values[field.name]):
                values[field.name] = as_file(names) if isinstance(names, str) else list(map(as_file, names))
            if is_path := field.metadata.get("path"):
                values[field.name] = _absolute(values[field.name], is_path)
            elif field.metadata.get("once"):
                del values[field.name]
        return yaml.dump(values, Dumper=_Dumper, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """Quotes text such as 1e-5, which PyYAML takes for text but the config's reader for a number."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d._]+[eE][-+]?\d+$"), "-+.0123456789")


def _absolute(value: Any, is_path: Callable[[str], bool]) -> Any:
    if isinstance(value, list):
        return [_absolute(item, is_path) for item in value]
    if isinstance(value, dict):
        return {key: _absolute(item, is_path) for key, item in value.items()}
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return os.path.abspath(value) if isinstance(value, str) and is_path(value) else value
