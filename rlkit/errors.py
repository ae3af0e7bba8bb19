"""The errors that users are meant to read."""

from __future__ import annotations

import importlib
from types import ModuleType


class InputError(ValueError):
    """A flag, file or argument is wrong. The command line prints it without a traceback."""


class RunError(RuntimeError):
    """A run cannot go on, for a stated cause. The command line prints it without a traceback."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional package, or name the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f'This needs the package "{error.name}". In the rlkit checkout, run: pip install ".[{extra}]"'
        ) from error
