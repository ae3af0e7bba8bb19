"""Where the commands' scripts are. A script has a docstring, a ``Config`` dataclass and ``main(config)``."""

from __future__ import annotations

import ast
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent


def find_commands() -> dict[str, Path]:
    """The script of each recipe, then of each other command, by name."""
    # A wheel has the recipes inside the package; a checkout has them beside it.
    recipes = next(path for path in (_PACKAGE / "recipes", _PACKAGE.parent / "sota-implementations") if path.is_dir())
    scripts = [path for path in sorted(recipes.glob("*/*.py")) if path.stem == path.parent.name.replace("-", "_")]
    return {command_name(path): path for path in [*scripts, *sorted(_PACKAGE.glob("cli/commands/[!_]*.py"))]}


def command_name(script: Path) -> str:
    return script.stem.replace("_", "-")


def summary(script: Path) -> str:
    """The first line of a script's docstring, without running it."""
    return (ast.get_docstring(ast.parse(script.read_bytes())) or "").partition("\n")[0]
