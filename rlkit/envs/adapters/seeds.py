"""Tasks for envs that make their own problem from a seed."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

from rlkit.envs.env import Env
from rlkit.tasks.rows import Row
from rlkit.tasks.splits import as_tasks, generate
from rlkit.tasks.task import Task
from rlkit.tasks.tasks import Tasks


def seeded_tasks(env: Callable[[], Env], split: str, seed: int, size: int) -> Tasks:
    """Tasks whose one column is ``env_seed``. The splits share no seed."""

    def sample(rng: random.Random) -> tuple[Any, Row]:
        env_seed = rng.randrange(2**31)
        return env_seed, {"env_seed": env_seed}

    return as_tasks(generate(sample, split, seed, size), split, seed, env=env)


def seed_of(task: Task) -> int:
    return int(task.row.get("env_seed", task.seed))
