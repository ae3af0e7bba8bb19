"""The sums of the arithmetic task with answers written out: data for the recipes that sample nothing."""

from __future__ import annotations

import random

from rlkit.envs.builtin.arithmetic import arithmetic
from rlkit.tasks.rows import Row

_NO_ANSWER = ("I do not know.", "That is a sum of two numbers.", "Please use a calculator.")


def sum_demonstrations(split: str = "train", seed: int = 0) -> list[Row]:
    """``prompt`` and ``completion``, as messages."""
    return [{"prompt": row["prompt"], "completion": row["chosen"]} for row in sum_preferences(split, seed)]


def sum_preferences(split: str = "train", seed: int = 0) -> list[Row]:
    """``prompt``, ``chosen`` and ``rejected``. Of four rejected replies, three have a wrong number and one has none."""
    rng, rows = random.Random(f"{split} {seed if split == 'train' else 0}"), []
    for row in arithmetic(split, seed, size=2000).rows:
        wrong = rng.choice([number for number in range(20, 199) if str(number) != row["answer"]])
        rejected = f"The sum is {wrong}." if rng.random() < 0.75 else rng.choice(_NO_ANSWER)
        rows.append(
            {
                "prompt": [{"role": "user", "content": row["prompt"]}],
                "chosen": [{"role": "assistant", "content": f"The sum is {row['answer']}."}],
                "rejected": [{"role": "assistant", "content": rejected}],
            }
        )
    return rows
