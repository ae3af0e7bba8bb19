"""Countdown: reach a target with the four operations, using each given number once."""

from __future__ import annotations

import random
import re
from collections.abc import Sequence
from typing import Any

from rlkit.envs.tools.calculator import evaluate
from rlkit.envs.tools.tool import ToolError
from rlkit.errors import InputError
from rlkit.rewards.text import replies
from rlkit.tasks.rows import Row
from rlkit.tasks.splits import as_tasks, generate
from rlkit.tasks.tasks import Tasks

_PROMPT = (
    "Use each of the numbers {numbers} exactly once, with + - * / and parentheses, to make {target}. "
    "Put one expression between <answer> and </answer>."
)


def reaches_target(completions: Sequence[Any], numbers: Sequence[Sequence[int]], target: Sequence[int]) -> list[float]:
    """1 if the last ``<answer>`` uses each number once and equals the target, else 0. It may end in ``= target``."""
    return [float(_solves(*case)) for case in zip(replies(completions), numbers, target, strict=True)]


def _solves(reply: str, numbers: Sequence[int], target: int) -> bool:
    answers = re.findall(r"<answer>([^<]*)</answer>", reply)
    expression, equals, claimed = (answers[-1] if answers else "").partition("=")
    if equals and claimed.strip() != str(target):
        return False
    if re.search(r"[^0-9+\-*/×÷()\s]|[*/×÷]{2}", expression):
        return False
    if sorted(re.findall(r"\d+", expression)) != sorted(map(str, numbers)):
        return False
    try:
        return evaluate(expression) == target
    except ToolError:
        return False


def countdown(split: str = "train", seed: int = 0, *, size: int = 5000, count: int = 3) -> Tasks:
    """Puzzles of ``count`` numbers below 100. Each has a solution, kept in the ``solution`` column."""
    if not 2 <= count <= 8:
        raise InputError(f"Countdown takes a count of 2 to 8 numbers, not {count}.")

    def sample(rng: random.Random) -> tuple[Any, Row]:
        while True:
            numbers = [rng.randint(1, 99) for _ in range(count)]
            terms = list(map(str, numbers))
            while len(terms) > 1:
                rng.shuffle(terms)
                terms.append(f"({terms.pop()} {rng.choice('+-*/')} {terms.pop()})")
            try:
                value = evaluate(terms[0])
            except ToolError:
                continue
            if value.denominator == 1 and 1 <= value < 1000:
                prompt = _PROMPT.format(numbers=", ".join(map(str, numbers)), target=value)
                row = {"prompt": prompt, "numbers": numbers, "target": int(value), "solution": terms[0][1:-1]}
                return sorted(numbers), row

    return as_tasks(generate(sample, split, seed, size), split, seed, rewards=[reaches_target])
