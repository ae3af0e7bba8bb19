"""Batches of scored episodes, in step with the learner."""

from __future__ import annotations

from typing import Any, Self

from tensordict import TensorDict

from rlkit.collectors.group import Group
from rlkit.collectors.player import Player
from rlkit.collectors.rollout import make_rollout
from rlkit.collectors.tally import Tally
from rlkit.data import from_rows
from rlkit.engines import Engine
from rlkit.envs import Task, TaskSource
from rlkit.errors import InputError, expect


class Collector:
    """An endless iterator of batches, each of ``prompts_per_step`` whole groups, ordered by id.

    Args:
        tasks: Where the prompts, envs and rewards come from.
        engine: Samples the turns.
        prompts_per_step: Groups in a batch. A task whose prompt is too long is replaced by the next.
        refills: Dynamic sampling: up to this many more rounds replace the groups whose rewards are all equal.
            If that does not fill the batch, such groups do.
        settings: The fields of ``Rollout`` and of ``Sampling``: ``num_generations``, ``max_completion_length``,
            ``temperature``, ``seed`` and the rest.
    """

    def __init__(
        self, tasks: TaskSource, engine: Engine, prompts_per_step: int = 8, *, refills: int = 0, **settings: Any
    ) -> None:
        expect(tasks, "draw", "tasks such as rlkit.Tasks(data, rewards)")
        if prompts_per_step < 1 or refills < 0:
            raise InputError(
                f"prompts_per_step must be above 0 and refills 0 or more, not {prompts_per_step} and {refills}."
            )
        self.tasks, self.engine, self.prompts_per_step, self.refills = tasks, engine, prompts_per_step, refills
        self.rollout = make_rollout(**settings)
        self.player = self._make_player()
        self.trainer_state = self.player.trainer_state
        self.tally = Tally()
        self._undelivered: dict[int, dict[str, Any]] = {}
        self._again: list[Task] = []
        self._spent: list[int] = []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> TensorDict:
        self.tally.new_batch()
        self._spent.clear()
        kept: list[Group] = []
        flat: list[Group] = []
        for _ in range(1 + self.refills):
            for group in self._round(self.prompts_per_step - len(kept)):
                (kept if group.has_spread or not self.refills else flat).append(group)
        self.engine.rest()
        if self.refills:
            self.tally.counts["prompts/replaced"] = len(kept) + len(flat) - self.prompts_per_step
        groups = sorted((kept + flat)[: self.prompts_per_step], key=lambda group: group.id)
        batch = from_rows([row for group in groups for row in group.rows])
        for number in self._spent:
            self._undelivered.pop(number, None)
        self.trainer_state.global_step += 1
        return batch

    @property
    def metrics(self) -> dict[str, float]:
        """What the latest batch does not show itself: skipped prompts, failed calls and missing scores."""
        return dict(self.tally.counts)

    def state_dict(self) -> dict[str, Any]:
        """The position in the tasks, and that of each task which was drawn and is not yet in a batch."""
        undelivered = list(self._undelivered.values())
        return {"tasks": self.tasks.state_dict(), "undelivered": undelivered, "steps": self.trainer_state.global_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the state of any kind of collector. Its undelivered tasks are played first, from their start."""
        self._undelivered, self._again = {}, []
        for position in state["undelivered"]:
            self.tasks.load_state_dict(position)
            self._again.append(self._draw_new())
        self.tasks.load_state_dict(state["tasks"])
        self.trainer_state.global_step = state["steps"]

    def close(self) -> None:
        """Drop the open episodes, and close the engine."""
        self.player.cancel()
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _round(self, count: int) -> list[Group]:
        """``count`` groups that have rows."""
        groups: list[Group] = []
        while len(groups) < count:
            played = self._play(count - len(groups))
            self.tally.add(played)
            self._spent += [group.id for group in played]
            groups += [group for group in played if group.rows and not group.failures.keys() & self.tally.unproven]
        return groups

    def _play(self, count: int) -> list[Group]:
        return self.player.play([self._draw() for _ in range(count)])

    def _draw(self) -> Task:
        return self._again.pop(0) if self._again else self._draw_new()

    def _draw_new(self) -> Task:
        position = self.tasks.state_dict()
        task = self.tasks.draw()
        self._undelivered[task.id] = position
        return task

    def _make_player(self) -> Player:
        return Player(self.engine, self.rollout)
