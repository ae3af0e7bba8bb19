"""The tasks that ``--env NAME`` selects."""

from collections.abc import Callable

from rlkit.envs.builtin.arithmetic import arithmetic
from rlkit.envs.tasks import Tasks

BUILT_IN: dict[str, Callable[..., Tasks]] = {
    "arithmetic": arithmetic,
}
"""Each is called as ``make(split="train" or "test", seed=0, **options)``."""
