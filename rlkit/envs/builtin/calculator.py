"""Arithmetic that a small model gets right only with the calculator."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import Any

from rlkit.envs.builtin.arithmetic import right_number
from rlkit.envs.tools import TOOLS
from rlkit.envs.tools.tool_env import ToolEnv
from rlkit.tasks.rows import Row
from rlkit.tasks.splits import as_tasks, generate
from rlkit.tasks.tasks import Tasks

_QUESTIONS = ("What is {} * {}?", "What is {} times {}?", "Multiply {} by {}.", "Find the product of {} and {}.")


def _sample(rng: random.Random) -> tuple[Any, Row]:
    a, b = rng.randint(101, 999), rng.randint(101, 999)
    row = {"prompt": rng.choice(_QUESTIONS).format(a, b), "answer": str(a * b), "expression": f"{a} * {b}"}
    return sorted((a, b)), row


def calculator(split: str = "train", seed: int = 0, *, size: int = 5000) -> Tasks:
    """Products of two three-digit numbers, with the ``calculator`` tool."""
    rows = generate(_sample, split, seed, size)
    return as_tasks(rows, split, seed, rewards=[right_number], env=ToolEnv([TOOLS["calculator"]]))


def calculator_demonstrations(size: int = 256, seed: int = 0) -> Iterator[dict[str, Any]]:
    """Solved episodes from the training split, as ``{"messages": ..., "tools": ...}``, for a supervised warm start."""
    tools = ToolEnv([TOOLS["calculator"]]).tools
    for row in generate(_sample, "train", seed, size):
        function = {"name": "calculator", "arguments": {"expression": row["expression"]}}
        messages = [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]},
            {"role": "tool", "name": "calculator", "content": row["answer"]},
            {"role": "assistant", "content": row["answer"]},
        ]
        yield {"messages": messages, "tools": tools}
