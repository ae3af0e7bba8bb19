"""The batch of rollouts, and functions to build, join and store it."""

from rlkit.data.batch import as_column, cat, column, from_rows, require, trim, validate
from rlkit.data.episodes import ROLE_STRIDE, episode_tokens, first_rows, group_rewards, masked_rows, sum_by
from rlkit.data.media import row_inputs, row_media
from rlkit.data.storage import load_batch, save_batch

__all__ = [
    "ROLE_STRIDE",
    "as_column",
    "cat",
    "column",
    "episode_tokens",
    "first_rows",
    "from_rows",
    "group_rewards",
    "load_batch",
    "masked_rows",
    "require",
    "row_inputs",
    "row_media",
    "save_batch",
    "sum_by",
    "trim",
    "validate",
]
