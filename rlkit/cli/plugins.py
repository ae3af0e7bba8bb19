"""Users' own code, named on the command line as ``file.py:name``."""

from __future__ import annotations

import functools
import importlib.util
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
    """A built-in object, or one from a file. The file may import its neighbours."""
    if name in built_in:
        return built_in[name]
    file, _, attribute = name.rpartition(":")
    if not file.lower().endswith(".py"):
        raise InputError(f'{flag} "{name}" is neither file.py:name nor a built-in name ({", ".join(built_in)}).')
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise InputError(f"{flag} {name}: there is no file {path}.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = import_file(path)
    if not hasattr(module, attribute):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise InputError(f'{flag} {name}: {file} has no "{attribute}" (it defines: {", ".join(own) or "nothing"}).')
    return getattr(module, attribute)
