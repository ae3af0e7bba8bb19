"""Fills a script's ``Config``: from its ``config.yaml``, then ``--config`` files, then flags."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import jsonargparse
from docstring_parser import parse_from_object

from rlkit.cli.recipes import command_name
from rlkit.errors import InputError


class _Parser(jsonargparse.ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """The cause alone: the usage of a recipe is a screen long."""
        raise InputError(f"{message}\nSee {self.prog} --help.") from ex


def parse_config(script: ModuleType, argv: Sequence[str]) -> Any:
    """Fields are flags. A list takes several values, and a field with ``positional`` in its metadata needs no flag."""
    path = Path(str(script.__file__))
    base = path.with_name("config.yaml")
    parser = _Parser(
        prog=f"rlkit {command_name(path)}",
        usage="%(prog)s [flags]",
        description=script.__doc__,
        default_config_files=[base] if base.exists() else None,
    )
    named = ", ".join(sorted(file.stem for file in path.parent.glob("*.yaml") if file != base))
    parser.add_argument("--config", action="config", help=f"A YAML file of flags{named and ', or one of: '}{named}.")
    hints = typing.get_type_hints(script.Config)
    helps = _helps(script.Config)
    lists = set()
    for field in dataclasses.fields(script.Config):
        kind, options = hints[field.name], {"help": helps.get(field.name, "").replace("%", "%%")}
        if typing.get_origin(kind) is list:
            kind, options["nargs"] = typing.get_args(kind)[0], "+" if field.metadata.get("positional") else "*"
            lists.add(f"--{field.name}")
        if field.metadata.get("positional"):
            parser.add_argument(field.name, type=kind, **options)
        else:
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            parser.add_argument(f"--{field.name}", type=kind, default=default, **options)
    parsed = parser.parse_args(_arranged(argv, lists, path.parent))
    config = script.Config(**{field.name: parsed[field.name] for field in dataclasses.fields(script.Config)})
    config.recipe = command_name(path)
    return config


def _helps(config: type) -> dict[str, str]:
    """The docstring under each field."""
    documented = [parse_from_object(kind).params for kind in reversed(config.__mro__) if dataclasses.is_dataclass(kind)]
    return {field.arg_name: field.description or "" for fields in documented for field in fields}


def _arranged(argv: Sequence[str], lists: set[str], folder: Path) -> list[str]:
    """Put ``--config`` first, so that flags win wherever they stand, and join the repeats of a list's flag."""
    flags: list[list[str]] = [[]]
    for word in argv:
        name, equals, value = word.partition("=")
        if equals and (name == "--config" or name in lists) and not value.startswith("-"):
            flags.append([name, value])
        elif word.startswith("--"):
            flags.append([word])
        else:
            flags[-1].append(word)
    joined: dict[str | int, list[str]] = {}
    for i, (name, *values) in enumerate(flags[1:]):
        if name == "--config":
            values = [
                str(own) if (own := folder / f"{x}.yaml").is_file() and not Path(x).is_file() else x for x in values
            ]
        joined.setdefault(name if name in lists else i, [name]).extend(values)
    return flags[0] + [
        word for flag in sorted(joined.values(), key=lambda flag: flag[0] != "--config") for word in flag
    ]
