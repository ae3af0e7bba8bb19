"""Train and test splits of the built-in tasks."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Callable
from typing import Any

from rlkit.errors import InputError
from rlkit.tasks.rows import Row
from rlkit.tasks.tasks import Tasks

TEST_SIZE = 200
_HELD_OUT_ONE_IN = 10
_PATIENCE = 1000


def is_train(split: str) -> bool:
    if split not in ("train", "test"):
        raise InputError(f'The split must be "train" or "test", not {split!r}.')
    return split == "train"


def held_out(key: Any) -> bool:
    """Whether a problem belongs to the test split: one in ten, by a hash of the key's ``repr``."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()) % _HELD_OUT_ONE_IN == 0


def generate(sample: Callable[[random.Random], tuple[Any, Row]], split: str, seed: int, size: int) -> list[Row]:
    """Distinct rows of one split: ``size`` for training, or the fixed test set. Fewer if the problems run out.

    ``sample`` returns a key and a row. The key picks the split, so rows with the same key, such as one sum in
    either order, never fall on both sides, whatever the seed.
    """
    train = is_train(split)
    if size < 1:
        raise InputError(f"The size must be at least 1, not {size}.")
    rng = random.Random(f"train {seed}" if train else "test")
    rows: dict[str, Row] = {}
    misses = 0
    while len(rows) < (size if train else TEST_SIZE) and misses < _PATIENCE:
        key, row = sample(rng)
        misses += 1
        if held_out(key) != train and repr(row) not in rows:
            rows[repr(row)], misses = row, 0
    if not rows:
        raise InputError(f"These options give too few distinct problems for a {split} split. Make the task larger.")
    return list(rows.values())


def as_tasks(rows: Any, split: str, seed: int, **options: Any) -> Tasks:
    """Training tasks are shuffled by ``seed``. Test tasks keep one order and one set of seeds."""
    train = is_train(split)
    return Tasks(rows, shuffle=train, seed=seed if train else 0, **options)
