"""Users' own code, named on the command line as ``file.py:name`` or ``package.module:name``."""

from __future__ import annotations

import ast
import functools
import importlib.util
import os
import sys
import zlib
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from rlkit.errors import InputError


@functools.cache
def import_file(path: Path) -> ModuleType:
    """Run a file once, as a module whose name cannot collide with another's.

    That is the file's own name if ``import`` finds it so, as a spawned child process then does too.
    """
    if _is_importable(path):
        return importlib.import_module(path.stem)
    name = f"{path.stem.replace('.', '_')}_{zlib.crc32(bytes(path)):08x}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise InputError(f"{path} is not a Python file.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_importable(path: Path) -> bool:
    if path.stem in sys.modules:
        return getattr(sys.modules[path.stem], "__file__", None) == str(path)
    spec = importlib.util.find_spec(path.stem) if "." not in path.stem else None
    return spec is not None and spec.origin == str(path)


def resolve(name: str, built_in: Mapping[str, Any], flag: str) -> Any:
    """A built-in object, or one from a file or a module. A file may import its neighbours, also by relative imports."""
    if name in built_in:
        return built_in[name]
    source, _, attribute = name.rpartition(":")
    if source.lower().endswith(".py"):
        module = _from_file(Path(source).expanduser().absolute(), f"{flag} {name}")
    elif _is_module_name(source):
        module = _from_module(source, f"{flag} {name}")
    else:
        known = f" nor a built-in name ({', '.join(built_in)})" if built_in else ""
        raise InputError(f'{flag} "{name}" is neither file.py:name nor package.module:name{known}.')
    if not hasattr(module, attribute):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise InputError(f'{flag} {name}: {source} has no "{attribute}" (it defines: {", ".join(own) or "nothing"}).')
    return getattr(module, attribute)


def as_file(name: str) -> str:
    """``package.module:name`` as ``file.py:name`` if it is in the working folder, to be found from any other."""
    source, _, attribute = name.rpartition(":")
    if _is_module_name(source) and not source.lower().endswith(".py"):
        stem = Path(*source.split(".")).absolute()
        for path in (stem / "__init__.py", stem.with_suffix(".py")):
            if path.is_file() and _place(path)[0] == Path.cwd():
                return f"{path}:{attribute}"
    return name


def _is_module_name(source: str) -> bool:
    return all(part.isidentifier() for part in source.split("."))


def _from_module(name: str, given: str) -> ModuleType:
    _add_to_path(Path.cwd())  # As under `python -m`.
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(f"{given}: there is no module {error.name}, installed or in {Path.cwd()}.") from None


def _from_file(path: Path, given: str) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{given}: there is no file {path}.")
    path = Path(os.path.normpath(path))
    root, needs_package = _place(path)
    _add_to_path(root)
    if not needs_package:
        _add_to_path(path.parent)
        return import_file(path)
    top, *inner = path.relative_to(root).with_suffix("").parts
    found = importlib.util.find_spec(top) if "." not in top else None
    if not any((root / top).samefile(folder) for folder in getattr(found, "submodule_search_locations", None) or ()):
        raise InputError(
            f"{given} has relative imports, so it is imported as a part of the package {root / top}. Python cannot "
            f'import that as "{top}": the name has a dot, or another module has it. Rename the folder.'
        )
    return importlib.import_module(".".join([top, *inner]).removesuffix(".__init__"))


def _place(path: Path) -> tuple[Path, bool]:
    """The folder that holds the file's outermost package, and whether the file runs only as a part of that package."""
    try:
        levels = [node.level for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)]
    except (SyntaxError, ValueError):  # Importing it will say where.
        levels = []
    depth = max([*levels, int(path.name == "__init__.py")])
    root = path.parents[min(depth, len(path.parents) - 1)]
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return root, depth > 0


def _add_to_path(folder: Path) -> None:
    """Last, so that it hides no installed package. Child processes and Ray workers get this path."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
