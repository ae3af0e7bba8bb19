"""Rows of data as an endless supply of tasks."""

from __future__ import annotations

import copy
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rlkit.chat.messages import has_pictures
from rlkit.errors import InputError, expect
from rlkit.rewards.reward import STANDARD_ARGUMENTS, RewardFunction
from rlkit.rewards.rubric import Rubric
from rlkit.tasks.columns import ANSWER_COLUMNS
from rlkit.tasks.fields import Fields
from rlkit.tasks.row_pictures import looks_like_pictures, pictures_of, placed, read_inside, reader
from rlkit.tasks.rows import Row, Rows
from rlkit.tasks.sources import Source, read_rows
from rlkit.tasks.task import Task

logger = logging.getLogger(__name__)


class Tasks:
    """A dataset of prompts with their rewards. It draws tasks from the rows, epoch after epoch.

    Args:
        source: Whatever ``read_rows`` reads.
        rewards: Reward functions, or a ``Rubric`` with their weights. None is called here.
        env: Makes the ``Env`` of each episode.
        agent: Instead of an env: ``solve(task, endpoint)``, plain or async, which returns its reward.
        system_prompt: Put before a prompt that has no system message, unless the row has a ``system`` column.
        prompt_column: By default the first of ``prompt``, ``question`` and ``problem``, in any letter case; else a
            conversation without its last reply, or an ``instruction`` with its ``input``.
        prompt_optional: Whether rows may lack a prompt. With an env or an agent they always may.
        columns: New names for columns, as ``{"old": "new"}``. A dotted name reads a nested value.
        split: The part of a source that has several.
        shuffle: Whether to shuffle the rows in each epoch. A stream keeps its order.
        seed: Decides the orders, and the tasks' own seeds.
    """

    def __init__(
        self,
        source: Source,
        rewards: Sequence[RewardFunction] | RewardFunction | Rubric = (),
        *,
        env: Callable[[], Any] | None = None,
        agent: Callable[..., Any] | None = None,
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
        self.agent: Callable[..., Any] | None = None
        if agent is not None:
            if env is not None:
                raise InputError("Give an env or an agent, not both: an agent plays its own turns.")
            self.set_agent(agent)
        self.env, self.system_prompt, self.shuffle, self.seed = env, system_prompt, shuffle, seed
        self._reads_rows = env is not None or agent is not None
        self._needs_prompt = not self._reads_rows and not prompt_optional
        self.rows = read_rows(source, split)
        self.draws = 0
        self._epoch, self._order = -1, np.arange(0)
        self._prompt_column, self._columns = prompt_column, columns or {}
        self.set_rewards(rewards)
        for index, row in enumerate(self.rows if isinstance(self.rows, Rows) else [self.rows[0]]):
            self._check(index, row)
        self._warn_of_unseen_pictures()

    def set_agent(self, agent: Callable[..., Any]) -> None:
        """Have an agent run the episodes, instead of any env."""
        try:
            inspect.signature(agent).bind("task", "endpoint")
        except TypeError as error:
            raise InputError(f"An agent is called as solve(task, endpoint), but {agent!r:.80}: {error}.") from None
        self.env, self.agent = None, agent

    def set_rewards(self, rewards: Sequence[RewardFunction] | RewardFunction | Rubric) -> None:
        """Replace the rewards, and match the columns to their arguments."""
        rewards = [rewards] if callable(rewards) else rewards
        self.rubric = rewards if isinstance(rewards, Rubric) else Rubric(rewards) if rewards else None
        wanted = (self.rubric.arguments if self.rubric else set()) - set(STANDARD_ARGUMENTS)
        try:
            self._fields = Fields(
                self.rows, self._columns, self._prompt_column, wanted, self._needs_prompt, self._reads_rows
            )
            self.prompt_column = self._fields.prompt_column
            self._check_columns()
        except InputError as error:
            raise InputError(f"{self.rows.origin(0)}: {error}") from None
        for column, name in self._fields.names.items():
            if isinstance(self.rows, Rows) and name in wanted and name in ANSWER_COLUMNS:
                self.rows.check_certain(column)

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

    def outlines(self) -> Iterator[Task]:
        """The same pass with a blank for each picture, to check many rows quickly."""
        return (self._task(index, index, row, decode=False) for index, row in enumerate(self.rows))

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
        return {"draws": self.draws} | self._identity()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        now = self._identity()
        if changed := [f"{key} was {state.get(key)}, is {now[key]}" for key in now if state.get(key) != now[key]]:
            raise InputError(
                f"{self.rows.name} has changed since its position was saved ({'; '.join(changed)}). "
                "Put it back as it was, or start a new run."
            )
        self.draws = state["draws"]

    def _identity(self) -> dict[str, Any]:
        """What must be the same for a position to mean the same."""
        data = self.rows.fingerprint if isinstance(self.rows, Rows) else list(self.rows.columns)
        return {"rows": self.size, "data": data, "seed": self.seed, "shuffle": self.shuffle}

    def _task(self, number: int, index: int, values: Row, decode: bool = True) -> Task:
        read = reader(self.rows.folder(index), decode)
        try:
            cells = self._fields.pictures(values, read)
            given, system, tools = copy.deepcopy(self._fields.prompt(values))
            pictures = pictures_of(list(cells.values()))
            prompt = given and placed(read_inside(given, read), pictures)
            row = self._fields.row(values, read, cells)
        except InputError as error:
            raise self._at(index, error) from None
        if isinstance(prompt, list):
            # Chat templates test for keys.
            prompt = [{k: v for k, v in message.items() if v is not None or k == "content"} for message in prompt]
        return Task(
            number,
            prompt,
            row,
            draw_seed(self.seed, number),
            self.env,
            self.rubric,
            system or self.system_prompt,
            name=source if isinstance(source := row.get("data_source"), str) and source else None,
            origin=self.rows.origin(index),
            key=str(index if isinstance(self.rows, Rows) else self.rows.index(index)),
            tools=tools,
            pictures=tuple(pictures),
            text=given if pictures and isinstance(given, str) else None,
            agent=self.agent,
        )

    def _check(self, index: int, values: Row) -> None:
        try:
            prompt = self._fields.prompt(values)[0]
        except InputError as error:
            raise self._at(index, error) from None
        if self._fields.picture_columns or (isinstance(prompt, list) and has_pictures(prompt)):
            self._task(index, index, values, decode=False)

    def _warn_of_unseen_pictures(self) -> None:
        """A model that is asked about a picture which it never sees learns to guess, and nothing else would tell."""
        if self._fields.picture_columns or self.env is not None or self.agent is not None:
            return
        used = {*self._columns, self.prompt_column, *(self.rubric.arguments if self.rubric else ())}
        for name, cell in self.rows[0].items():
            if name not in used and looks_like_pictures(cell):
                advice = f"To show them, pass --columns '{{{name}: image}}'."
                logger.warning('%s: the model does not see the pictures of "%s". %s', self.rows.name, name, advice)

    def _at(self, index: int, error: InputError) -> InputError:
        return InputError(f"{self.rows.origin(index)}: {error} Mend or remove the row.")

    def _check_columns(self) -> None:
        others = [
            name for name in self._fields.names.values() if name != self.prompt_column or self._fields.keeps_prompt
        ]
        if self.rubric:
            if taken := [name for name in others if name in STANDARD_ARGUMENTS and name != self.prompt_column]:
                raise InputError(f'the column "{taken[0]}" has the name of an argument of rewards. Rename it.')
            self.rubric.check(others)


def draw_seed(seed: int, draw: int) -> int:
    """The seed of one draw's task."""
    return int(np.random.SeedSequence([seed, draw]).generate_state(1)[0])
