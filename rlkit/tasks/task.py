"""What a collector asks of a task and of its source."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from rlkit.pictures import Picture
from rlkit.rewards.rubric import Rubric
from rlkit.tasks.messages import Prompt


@dataclass(frozen=True)
class Task:
    """One draw from a task source. All the episodes (rollouts) of a group have the same task.

    Attributes:
        id: The number of the draw. It becomes the batch's ``group``; a collector raises one that is not above all
            earlier ones.
        prompt: The row's prompt, or ``None`` where the env writes its own.
        row: The row's other columns. Rewards get them by keyword, and the batch keeps them.
        seed: For an env's own randomness: the same for the group, different for each draw.
        env: Makes a fresh ``Env`` for each episode. ``None`` is a single turn on ``prompt``.
        rubric: Scores the finished episodes. Its reward is added to the env's own.
        system_prompt: Put before a prompt that has no system message.
        name: The source's name in a mixture; metrics are also logged per name.
        origin: Where the row came from, for error messages: ``train.jsonl, line 212``.
        key: Names the row in its source: the same in every epoch and after resuming. ``None`` if the source has none.
        tools: JSON schemas that the prompt shows, unless the env has tools of its own.
        pictures: Those of the row's ``image`` or ``images`` column. ``prompt`` has them in their places.
        text: The row's prompt, if that was plain text and ``prompt`` is a message for its pictures' sake.
        drawn_from: Set by a ``Mixture``: the name of the source, and the task as that source gave it.
        agent: Runs each episode instead of an env, as ``agent(task, endpoint)``.
    """

    id: int
    prompt: Prompt | None
    row: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    env: Callable[[], Any] | None = None
    rubric: Rubric | None = None
    system_prompt: str | None = None
    name: str | None = None
    origin: str = "a task"
    key: str | None = None
    tools: list[dict[str, Any]] | None = None
    drawn_from: tuple[str, Task] | None = field(default=None, repr=False, compare=False)
    pictures: tuple[Picture, ...] = ()
    text: str | None = None
    agent: Callable[..., Any] | None = None

    def copy(self) -> Task:
        """For one episode: the rest of its group has the same task, and an env may edit the prompt, row or tools."""
        return replace(self, prompt=deepcopy(self.prompt), row=deepcopy(self.row), tools=deepcopy(self.tools))


class TaskSource(Protocol):
    """An endless supply of tasks whose position can be saved.

    ``observe(task, rewards)`` is optional. It gets a task that ``draw`` gave, and the reward of each of its episodes,
    NaN where one has none. Tasks may come back in any order, and several draws later.
    """

    def draw(self) -> Task:
        """The next task. Ids count up from 0."""

    def state_dict(self) -> dict[str, Any]:
        """The position, as plain JSON values."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from a saved position."""


def report_rewards(source: TaskSource, task: Task, rewards: Sequence[float]) -> None:
    """Tell a source how a task went, if it has an ``observe`` method."""
    if observe := getattr(source, "observe", None):
        observe(task, list(rewards))
