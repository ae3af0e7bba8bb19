"""Rows of data as an endless supply of tasks."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlkit.envs.env import Env, Task
from rlkit.rewards.rubric import RewardFunction, Rubric


class Tasks:
    """Draws tasks from a file or an iterable of rows, and starts again when they run out."""

    def __init__(
        self,
        source: str | os.PathLike[str] | Iterable[Mapping[str, Any] | str],
        rewards: Sequence[RewardFunction] | Rubric = (),
        *,
        env: Callable[[], Env] | None = None,
        system_prompt: str | None = None,
        prompt_column: str | None = None,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        if isinstance(source, str | os.PathLike):
            source = [json.loads(line) for line in Path(source).read_text("utf-8-sig").splitlines() if line.strip()]
        self.rows = [{"prompt": row} if isinstance(row, str) else row for row in source]
        self.rubric = rewards if isinstance(rewards, Rubric) else Rubric(rewards) if rewards else None
        self.env, self.system_prompt, self.shuffle, self.seed = env, system_prompt, shuffle, seed
        self.prompt_column = prompt_column or "prompt"
        self.draws = 0

    def __len__(self) -> int:
        return len(self.rows)

    def draw(self) -> Task:
        epoch, index = divmod(self.draws, len(self.rows))
        if self.shuffle:
            index = int(np.random.default_rng([self.seed, epoch]).permutation(len(self.rows))[index])
        row = dict(self.rows[index])
        seed = int(np.random.SeedSequence([self.seed, self.draws]).generate_state(1)[0])
        task = Task(self.draws, row.pop(self.prompt_column, None), row, seed, self.env, self.rubric, self.system_prompt)
        self.draws += 1
        return task

    def state_dict(self) -> dict[str, Any]:
        return {"draws": self.draws}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.draws = state["draws"]
