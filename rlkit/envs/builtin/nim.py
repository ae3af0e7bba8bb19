"""Nim, a game for self-play that a very small model can learn on a CPU."""

from __future__ import annotations

import random
from typing import Any

from rlkit.tasks.splits import TEST_SIZE, as_tasks, is_train
from rlkit.tasks.task import Task
from rlkit.tasks.tasks import Tasks

_PILES = (2, 4, 5)
"""From each, the first player can force a win."""


async def _move(player: Any, stones: int) -> int:
    messages = [
        {"role": "user", "content": f"You may take 2 stones or 1. There are {stones}."},
        {"role": "assistant", "content": f"With {stones} stones, I take "},
    ]
    return {"1": 1, "2": 2}.get((await player.achat(messages, max_tokens=1))["content"], 0)


async def play(task: Task, endpoint: Any) -> dict[str, float]:
    """The policy plays the row's ``roles``, and a random opponent any other. An illegal move loses."""
    rng, stones = random.Random(task.seed), task.row["stones"]
    players = {role: endpoint.as_role(role) for role in task.row["roles"]}
    mover, other = "first", "second"
    while True:
        take = await _move(players[mover], stones) if mover in players else rng.randint(1, min(2, stones))
        if not 0 < take < stones:
            return {role: float(role == (mover if take == stones else other)) for role in players}
        stones, mover, other = stones - take, other, mover


def nim(split: str = "train", seed: int = 0) -> Tasks:
    """Two players take 1 or 2 stones in turn, and whoever takes the last wins.

    In training the policy plays both. In the test split it moves first, against a random opponent.
    """
    roles, size = (["first", "second"], len(_PILES)) if is_train(split) else (["first"], TEST_SIZE)
    rows = [{"stones": _PILES[i % len(_PILES)], "roles": roles} for i in range(size)]
    return as_tasks(rows, split, seed, agent=play)
