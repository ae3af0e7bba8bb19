"""Rows of data as an endless supply of tasks."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rlkit.errors import InputError, expect
from rlkit.rewards.reward import STANDARD_ARGUMENTS, RewardFunction
from rlkit.rewards.rubric import Rubric
from rlkit.tasks.messages import prompt_fault
from rlkit.tasks.rows import PROMPT_COLUMNS, Row, Rows
from rlkit.tasks.sources import Source, read_rows
from rlkit.tasks.task import Task


class Tasks:
    """Draws tasks from rows of data, and starts again when they run out.

    Args:
        source: Whatever ``read_rows`` reads.
        rewards: Reward functions, or a ``Rubric`` with their weights. None is called here.
        env: Makes the ``Env`` of each episode.
        system_prompt: Put before a prompt that has no system message.
        prompt_column: By default the first of ``prompt``, ``question`` and ``problem``, in any letter case.
        prompt_optional: Whether rows may lack a prompt. With an env they always may.
        columns: New names for columns, as ``{"old": "new"}``.
        split: The part of a hub dataset or a ``DatasetDict``.
        shuffle: Whether each epoch has an order of its own. A stream keeps its order.
        seed: Decides the orders, and the tasks' own seeds.
    """

    def __init__(
        self,
        source: Source,
        rewards: Sequence[RewardFunction] | RewardFunction | Rubric = (),
        *,
        env: Callable[[], Any] | None = None,
        system_prompt: str | None = None,
        prompt_column: str | None = None,
        prompt_optional: bool = False,
        columns: Mapping[str, str] | None = None,
        split: str | None = None,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        if seed < 0:
            raise InputError(f"The seed must be 0 or more, not {seed}.")
        if env is not None:
            expect(env, "__call__", "what makes a fresh env for each episode, such as its class")
        self.env, self.system_prompt, self.shuffle, self.seed = env, system_prompt, shuffle, seed
        self._needs_prompt = env is None and not prompt_optional
        self.rows = read_rows(source, split)
        self.draws = 0
        self._epoch, self._order = -1, np.arange(0)
        self._given_prompt_column, self._given_columns = prompt_column, columns or {}
        self.set_rewards(rewards)
        key = next((old for old, new in self._names.items() if new == self.prompt_column), None)
        if key is not None:
            for index, row in enumerate(self.rows if isinstance(self.rows, Rows) else [self.rows[0]]):
                self._check_prompt(row[key], index)

    def set_rewards(self, rewards: Sequence[RewardFunction] | RewardFunction | Rubric) -> None:
        """Replace the rewards, and match the columns to their arguments."""
        rewards = [rewards] if callable(rewards) else rewards
        self.rubric = rewards if isinstance(rewards, Rubric) else Rubric(rewards) if rewards else None
        self._wanted = self.rubric.arguments if self.rubric else set()
        try:
            self._names = self._rename(self._given_columns)
            self.prompt_column = self._find_prompt(self._given_prompt_column)
            self._check_columns()
        except InputError as error:
            raise InputError(f"{self.rows.origin(0)}: {error}") from None

    @property
    def size(self) -> int | None:
        """The number of rows, or ``None`` for a stream."""
        return len(self.rows) if isinstance(self.rows, Rows) else None

    def __len__(self) -> int:
        if self.size is None:
            raise TypeError("A stream has no length.")
        return self.size

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Task]:
        """One pass in the data's own order, the same every time. The position of ``draw`` stays where it is."""
        return (self._task(index, index, row) for index, row in enumerate(self.rows))

    def draw(self) -> Task:
        index = self.draws
        if self.size is not None:
            epoch, index = divmod(index, self.size)
            if self.shuffle:
                if epoch != self._epoch:
                    self._epoch, self._order = epoch, np.random.default_rng([self.seed, epoch]).permutation(self.size)
                index = int(self._order[index])
        task = self._task(self.draws, index, self.rows[index])
        self.draws += 1
        return task

    def state_dict(self) -> dict[str, Any]:
        data = self.rows.fingerprint if isinstance(self.rows, Rows) else list(self.rows.columns)
        return {"draws": self.draws, "rows": self.size, "data": data, "seed": self.seed, "shuffle": self.shuffle}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        now = self.state_dict()
        del now["draws"]
        if changed := [f"{key} was {state.get(key)}, is {now[key]}" for key in now if state.get(key) != now[key]]:
            raise InputError(
                f"{self.rows.name} has changed since its position was saved ({'; '.join(changed)}). "
                "Put it back as it was, or start a new run."
            )
        self.draws = state["draws"]

    def _task(self, number: int, index: int, values: Row) -> Task:
        # A copy, since envs append to prompts and the row comes round again.
        row = dict.fromkeys(self._names.values())
        row |= {self._names.get(column, column): copy.deepcopy(value) for column, value in values.items()}
        prompt = None
        if self.prompt_column is not None:
            prompt = row[self.prompt_column] if self.prompt_column in self._wanted else row.pop(self.prompt_column)
            self._check_prompt(prompt, index)
        if isinstance(prompt, list):
            # Arrow gives every message the keys of all, and chat templates test for keys.
            prompt = [{k: v for k, v in message.items() if v is not None or k == "content"} for message in prompt]
        seed, origin = draw_seed(self.seed, number), self.rows.origin(index)
        return Task(number, prompt, row, seed, self.env, self.rubric, self.system_prompt, origin=origin)

    def _rename(self, columns: Mapping[str, str]) -> dict[str, str]:
        """Each column's name for rewards: as the user maps it, else as a reward spells it, else its own."""
        names = {column: column for column in self.rows.columns}
        for old, new in columns.items():
            if (column := _match(old, self.rows.columns)) is None:
                raise InputError(f'no "{old}" column to rename (found: {_listed(self.rows.columns)}).')
            names[column] = new
        for argument in sorted(self._wanted - set(STANDARD_ARGUMENTS)):
            if (name := _match(argument, list(names.values()))) is not None and name not in self._wanted:
                names = {old: argument if new == name else new for old, new in names.items()}
        if twice := [name for name in columns.values() if list(names.values()).count(name) > 1]:
            raise InputError(f'two columns would be named "{twice[0]}". Rename the other one too.')
        return names

    def _find_prompt(self, given: str | None) -> str | None:
        names = list(self._names.values())
        for candidate in [given] if given else PROMPT_COLUMNS:
            if (name := _match(candidate, names)) is not None:
                return name
        if given or self._needs_prompt:
            raise InputError(
                f'no "{given or "prompt"}" column (found: {_listed(names)}). Pass --prompt_column with one of them.'
            )
        return None

    def _check_columns(self) -> None:
        others = [name for name in self._names.values() if name != self.prompt_column or name in self._wanted]
        if self.rubric:
            if taken := [name for name in others if name in STANDARD_ARGUMENTS and name != self.prompt_column]:
                raise InputError(f'the column "{taken[0]}" has the name of an argument of rewards. Rename it.')
            self.rubric.check(others)

    def _check_prompt(self, prompt: Any, index: int) -> None:
        if (fault := prompt_fault(prompt)) and (self._needs_prompt or prompt not in (None, "")):
            raise InputError(f'{self.rows.origin(index)}: "{self.prompt_column}" {fault}. Mend or remove the row.')


def draw_seed(seed: int, draw: int) -> int:
    """The seed of one draw's task."""
    return int(np.random.SeedSequence([seed, draw]).generate_state(1)[0])


def _match(wanted: str, names: Sequence[str]) -> str | None:
    """The name that is ``wanted``, if need be apart from letter case and spaces."""
    if wanted in names:
        return wanted
    found = [name for name in names if _folded(name) == _folded(wanted)]
    if len(found) > 1:
        raise InputError(f'"{wanted}" could be any of the columns {_listed(found)}. Rename one.')
    return found[0] if found else None


def _folded(name: str) -> str:
    return "_".join(str(name).casefold().split())


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"{name!s:.60}" for name in names[:30]) or "none"
