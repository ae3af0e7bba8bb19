"""Functions that score completions."""

from rlkit.rewards.rubric import Rubric, threadsafe

__all__ = ["Rubric", "threadsafe"]
