"""Fills a script's ``Config``: from its ``config.yaml``, then ``--config`` files, then flags."""

from __future__ import annotations

import dataclasses
import difflib
import itertools
import typing
from collections.abc import Collection, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import jsonargparse
import yaml
from docstring_parser import parse_from_object

from rlkit.cli.recipes import command_name
from rlkit.errors import InputError


class _Parser(jsonargparse.ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """The cause alone: the usage of a recipe is a screen long."""
        raise InputError(f"{message}\nSee {self.prog} --help.") from ex


class _Text:
    """The type ``str | None``. The parser's own reads YAML first, and so takes "# Rules" for nothing."""

    def __call__(self, value: object) -> str | None:
        if not isinstance(value, str | None):
            raise ValueError(f"Expected text, not {value!r}. Put it in quotes.")
        return None if value == "null" else value

    def __repr__(self) -> str:
        return "str | null"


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
        kind = hints[field.name]
        options: dict[str, Any] = {"help": helps.get(field.name, "").replace("%", "%%")}
        if typing.get_origin(kind) is list:
            kind, options["nargs"] = typing.get_args(kind)[0], "+" if field.metadata.get("positional") else "*"
            lists.add(f"--{field.name}")
        elif kind == str | None:
            kind = _Text()
        if field.metadata.get("positional"):
            parser.add_argument(field.name, type=kind, **options)
        else:
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            parser.add_argument(f"--{field.name}", type=kind, default=default, **options)
    argv = _arranged(argv, lists, path.parent)
    for flag, value in itertools.pairwise(argv):
        if flag == "--config":
            _check_file(Path(value), hints.keys())
    parsed = parser.parse_args(argv)
    config = script.Config(**{field.name: parsed[field.name] for field in dataclasses.fields(script.Config)})
    config.recipe = command_name(path)
    return config


def _check_file(path: Path, names: Collection[str]) -> None:
    """The parser's own errors name neither the file nor the line, and it lets a repeated key win."""
    try:
        root = yaml.compose(path.read_text("utf-8"), yaml.SafeLoader)
    except (OSError, UnicodeDecodeError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"--config {path} cannot be read as YAML in UTF-8: {error}") from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f'--config {path} must have a line "name: value" for each flag.')
    seen = set()
    for key, _ in root.value:
        name, place = str(key.value), f"{path}, line {key.start_mark.line + 1}"
        if name in seen:
            raise InputError(f"{place}: {name} is given twice. Keep one.")
        if name.partition(".")[0] not in names:
            close = "".join(f" Did you mean {x}?" for x in difflib.get_close_matches(name, names, 1))
            raise InputError(f"{place}: there is no flag {name!r}.{close}")
        seen.add(name)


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
