"""Functions that score completions."""

from rlkit.background import threadsafe
from rlkit.rewards.judge import Judge
from rlkit.rewards.maths import math_answer
from rlkit.rewards.reward import RewardFunction
from rlkit.rewards.reward_model import RewardModel
from rlkit.rewards.rubric import Rubric
from rlkit.rewards.rules import exact_match, length_penalty, regex_format, think_format
from rlkit.rewards.text import completion_text

BUILT_IN: dict[str, RewardFunction] = {
    "math_answer": math_answer,
    "exact_match": exact_match,
    "think_format": think_format,
}
"""The rewards that need no arguments, by the names that ``--reward`` takes."""

__all__ = [
    "BUILT_IN",
    "Judge",
    "RewardModel",
    "Rubric",
    "completion_text",
    "exact_match",
    "length_penalty",
    "math_answer",
    "regex_format",
    "think_format",
    "threadsafe",
]
