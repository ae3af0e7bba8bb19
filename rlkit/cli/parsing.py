"""Fills a script's ``Config``: from its ``config.yaml``, then ``--config`` files, then flags."""

from __future__ import annotations

import dataclasses
import difflib
import re
import typing
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import jsonargparse
import yaml
from docstring_parser import parse_from_object

from rlkit.cli.recipes import command_name
from rlkit.cli.trl_flags import instead_of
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
    parser = _Parser(prog=f"rlkit {command_name(path)}", usage="%(prog)s [flags]", description=script.__doc__)
    named = ", ".join(sorted(file.stem for file in path.parent.glob("*.yaml") if file != base))
    parser.add_argument("--config", action="config", help=f"A YAML file of flags{named and ', or one of: '}{named}.")
    hints = typing.get_type_hints(script.Config)
    helps = _helps(script.Config)
    for field in dataclasses.fields(script.Config):
        kind = hints[field.name]
        options: dict[str, Any] = {"help": helps.get(field.name, "").replace("%", "%%")}
        if _is_list(kind):
            required = field.metadata.get("positional") and field.default_factory is dataclasses.MISSING
            kind, options["nargs"] = typing.get_args(kind)[0], "+" if required else "*"
        elif kind == str | None:
            kind = _Text()
        if field.metadata.get("positional"):
            if options.get("nargs") == "*":
                options["default"] = []
            parser.add_argument(field.name, type=kind, **options)
        else:
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            parser.add_argument(f"--{field.name}", type=kind, default=default, **options)
    files, argv = _arranged(argv, hints, path.parent)
    for file in [base, *files] if base.exists() else files:
        text = _read_file(file, hints)
        try:
            values = parser.parse_string(text, defaults=False).as_dict()
            parser.set_defaults(_unset_by(values, script.Config) | values)
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
    parser.set_defaults(
        _unset_by([word.partition("=")[0][2:] for word in argv if word.startswith("--")], script.Config)
    )
    parsed = parser.parse_args(argv)
    config = script.Config(**{field.name: parsed[field.name] for field in dataclasses.fields(script.Config)})
    config.recipe = command_name(path)
    return config


def _unset_by(names: Collection[str], config: Any) -> dict[str, Any]:
    """Of two flags that say the same thing, one that is given later replaces the other, by its metadata ``unsets``."""
    given = [field for field in dataclasses.fields(config) if field.name in names]
    return {name: value for field in given for name, value in field.metadata.get("unsets", {}).items()}


def _read_file(path: Path, hints: Mapping[str, Any]) -> str:
    """The file's YAML, with a list wherever a flag takes one.

    The parser's own errors name neither the file nor the line, and it lets a repeated key win.
    """
    try:
        root = yaml.compose(path.read_text("utf-8"), yaml.SafeLoader)
    except (OSError, UnicodeDecodeError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"--config {path} cannot be read as YAML in UTF-8: {error}") from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f'--config {path} must have a line "name: value" for each flag.')
    seen, faults = set(), []
    for i, (key, value) in enumerate(root.value):
        name, place = str(key.value), f"{path}, line {key.start_mark.line + 1}"
        if name in seen:
            faults.append(f"{place}: {name} is given twice. Keep one.")
        elif name.partition(".")[0] not in hints:
            faults.append(f"{place}: there is no flag {name!r}.{_advice(name, hints)}")
        seen.add(name)
        kind, empty = hints.get(name), value.tag.endswith(":null")
        if _is_list(kind) and not isinstance(value, yaml.SequenceNode):
            root.value[i] = key, yaml.SequenceNode("tag:yaml.org,2002:seq", [] if empty else [value])
        elif empty and kind and type(None) not in typing.get_args(kind):
            faults.append(f"{place}: {name} has no value. Give one, or remove the line.")
        elif typing.get_origin(kind) is typing.Literal and value.value not in (options := typing.get_args(kind)):
            faults.append(f"{place}: {name} must be one of {', '.join(options)}.")
    _refuse(faults)
    return yaml.serialize(root, explicit_start=True)  # Else a lone "name:" is taken for text.


def _refuse(faults: Sequence[str]) -> None:
    """All at once: a config that was written for another tool has dozens."""
    if faults:
        raise InputError("\n  ".join([f"{len(faults)} settings need a change:", *faults]) if faults[1:] else faults[0])


def _is_list(kind: Any) -> bool:
    return typing.get_origin(kind) is list


def _advice(unknown: str, hints: Mapping[str, Any]) -> str:
    if instead := instead_of(unknown):
        return f" {instead}"
    return "".join(f" Did you mean {x}?" for x in difflib.get_close_matches(unknown, hints, 1))


def _helps(config: type) -> dict[str, str]:
    """The docstring under each field."""
    documented = [parse_from_object(kind).params for kind in reversed(config.__mro__) if dataclasses.is_dataclass(kind)]
    return {field.arg_name: field.description or "" for fields in documented for field in fields}


def _arranged(argv: Sequence[str], hints: Mapping[str, Any], folder: Path) -> tuple[list[Path], list[str]]:
    """The ``--config`` files, and the other words, with the repeats of a list's flag joined."""
    lists = {f"--{name}" for name, kind in hints.items() if _is_list(kind)}
    flags: list[list[str]] = [[]]
    for word in argv:
        name, equals, value = word.partition("=")
        if equals and (name == "--config" or name in lists) and not value.startswith("-"):
            flags.append([name, value])
        elif word.startswith("--"):
            flags.append([word])
        else:
            flags[-1].append(word)
    names = [match[1] for flag, *_ in flags[1:] if (match := re.match(r"--([A-Za-z][\w-]*)($|[=.+])", flag))]
    unknown = [name for name in dict.fromkeys(names) if name not in (*hints, "config", "help", "print_config")]
    _refuse([f"There is no flag --{name}.{_advice(name, hints)}" for name in unknown])
    files: list[Path] = []
    joined: dict[str | int, list[str]] = {}
    for i, (name, *values) in enumerate(flags[1:]):
        if name == "--config" and values:
            files += [
                own if (own := folder / f"{x}.yaml").is_file() and not Path(x).is_file() else Path(x) for x in values
            ]
            continue
        if hints.get(name[2:]) is bool:
            values = values or ["true"]
        joined.setdefault(name if name in lists else i, [name]).extend(values)
    return files, flags[0] + [word for flag in joined.values() for word in flag]
