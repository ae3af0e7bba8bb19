"""Tools that a model calls, and the env that runs them."""

from collections.abc import Callable
from typing import Any

from rlkit.envs.tools import calculator, python

TOOLS: dict[str, Callable[..., Any]] = {"calculator": calculator.calculator, "python": python.python}
"""The tools that ``--tools NAME`` selects."""
