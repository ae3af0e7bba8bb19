"""A small multi-turn game: find a number from hints of higher and lower."""

from __future__ import annotations

import functools
import random
from typing import Any

from rlkit.envs.builtin.arithmetic import last_number
from rlkit.envs.env import Step
from rlkit.errors import InputError
from rlkit.rewards.text import reply
from rlkit.tasks.messages import Message
from rlkit.tasks.rows import Row
from rlkit.tasks.splits import as_tasks, generate
from rlkit.tasks.task import Task
from rlkit.tasks.tasks import Tasks


class GuessNumber:
    """The last number of each reply is the guess. Finding the row's ``secret`` within ``turns`` earns 1."""

    def __init__(self, turns: int) -> None:
        self.turns_left = turns

    def reset(self, task: Task) -> str:
        self.secret = task.row["secret"]
        return str(task.prompt)

    def step(self, message: Message) -> Step:
        guess = last_number(reply(message))
        self.turns_left -= 1
        if guess == self.secret or self.turns_left == 0:
            return Step(reward=float(guess == self.secret), done=True)
        if guess is None:
            return Step("Reply with one number.", reward=0.0)
        return Step("Higher." if guess < self.secret else "Lower.", reward=0.0)


def guess_number(split: str = "train", seed: int = 0, *, size: int = 5000, span: int = 15, turns: int = 4) -> Tasks:
    """Games on ``span`` consecutive numbers. Perfect play always wins if ``span < 2 ** turns``."""
    if span < 2 or turns < 1:
        raise InputError(f"guess_number needs span >= 2 and turns >= 1, not {span} and {turns}.")

    def sample(rng: random.Random) -> tuple[Any, Row]:
        low = rng.randint(1, 500)
        high = low + span - 1
        prompt = (
            f"I am thinking of a whole number from {low} to {high}. You have {turns} guesses, "
            "and after each I say Higher or Lower. Reply with one number."
        )
        return low, {"prompt": prompt, "low": low, "high": high, "secret": rng.randint(low, high)}

    return as_tasks(generate(sample, split, seed, size), split, seed, env=functools.partial(GuessNumber, turns))
