"""Two-digit sums: a task that a very small model can learn on a CPU."""

from __future__ import annotations

import random
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from rlkit.rewards.text import replies
from rlkit.tasks.rows import Row
from rlkit.tasks.splits import as_tasks, generate
from rlkit.tasks.tasks import Tasks

_NUMBER = re.compile(r"(?:(?<![\w)])[-−])?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "").replace("−", "-")) if numbers else None


def right_number(completions: Sequence[Any], answer: Sequence[Any], stop_reason: Sequence[str]) -> list[float]:
    """1 if the last number is the answer and the model then stopped by itself, else 0."""
    return [
        float(reason == "stop" and last_number(reply) == Decimal(str(expected)))
        for reply, expected, reason in zip(replies(completions), answer, stop_reason, strict=True)
    ]


def arithmetic(split: str = "train", seed: int = 0, *, size: int = 5000) -> Tasks:
    """Sums of two two-digit numbers."""

    def sample(rng: random.Random) -> tuple[Any, Row]:
        a, b = rng.randint(10, 99), rng.randint(10, 99)
        return sorted((a, b)), {"prompt": f"What is {a} + {b}?", "answer": str(a + b)}

    rows = generate(sample, split, seed, size)
    return as_tasks(rows, split, seed, rewards=[right_number], system_prompt="Answer briefly.")
