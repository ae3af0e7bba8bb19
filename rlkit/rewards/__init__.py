"""Functions that score completions."""

from rlkit.rewards.maths import math_answer
from rlkit.rewards.rubric import RewardFunction, Rubric, threadsafe
from rlkit.rewards.text import completion_text

BUILT_IN: dict[str, RewardFunction] = {"math_answer": math_answer}

__all__ = ["BUILT_IN", "Rubric", "completion_text", "math_answer", "threadsafe"]
