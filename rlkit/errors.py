"""The errors that users are meant to read."""

from __future__ import annotations

import importlib
import inspect
from types import ModuleType


class InputError(ValueError):
    """A flag, file or argument is wrong. The command line prints it without a traceback."""


class RunError(RuntimeError):
    """A run cannot go on, for a stated cause. The command line prints it without a traceback."""


def expect(value: object, attribute: str, wanted: str) -> None:
    """Refuse an argument of the wrong kind, which is one that lacks ``attribute``."""
    if not hasattr(value, attribute):
        raise InputError(f"Expected {wanted}, but got {type(value).__name__}.")


def missing_await(error: BaseException) -> str:
    """Advice, if a user's code took a coroutine for its result."""
    if isinstance(error, AttributeError) and inspect.iscoroutine(error.obj):
        return f"\n{error.obj.__qualname__} is async: call it with await, from an async def."
    return ""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional package, or name the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f'This needs the package "{error.name}". In the rlkit checkout, run: pip install ".[{extra}]"'
        ) from error
