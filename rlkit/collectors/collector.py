"""Batches of scored episodes, in step with the learner."""

from __future__ import annotations

import copy
import itertools
from dataclasses import replace
from typing import Any, NamedTuple, Self

from tensordict import TensorDict

from rlkit.data import from_rows
from rlkit.engines import Engine
from rlkit.episodes import EpisodeRunner, Group
from rlkit.episodes.failures import FailureMonitor
from rlkit.episodes.settings import make_settings
from rlkit.errors import InputError, expect
from rlkit.tasks import Task, TaskSource, report_rewards


class _Draw(NamedTuple):
    """A task as its source gave it, and the source's state just before."""

    task: Task
    position: dict[str, Any]


class Collector:
    """Collects rollouts: an endless iterator of batches, each of ``prompts_per_step`` whole groups, ordered by id.

    Args:
        tasks: Where the prompts, envs and rewards come from. If it has ``observe``, that is called with each task's
            rewards.
        engine: The inference engine.
        prompts_per_step: Groups in a batch. A task whose prompt is too long is replaced by the next.
        refills: Dynamic sampling: up to this many more rounds replace the groups whose rewards are all equal.
            If the batch is still not full, it is filled with such groups.
        settings: The fields of ``RolloutSettings`` and of ``Sampling``: ``num_generations``, ``max_completion_length``,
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
        self.settings = make_settings(**settings)
        self.runner = self._make_runner()
        self.trainer_state = self.runner.trainer_state
        self.failures = FailureMonitor()
        self._undelivered: dict[int, _Draw] = {}
        self._again: list[int] = []
        self._next_id = 0
        self._finished: list[Group] = []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> TensorDict:
        self.failures.new_batch()
        self._finished.clear()
        kept: list[Group] = []
        flat: list[Group] = []
        for _ in range(1 + self.refills):
            for group in self._round(self.prompts_per_step - len(kept)):
                (kept if group.has_spread or not self.refills else flat).append(group)
        self.engine.rest()
        if self.refills:
            self.failures.counts["prompts/replaced"] = len(kept) + len(flat) - self.prompts_per_step
        groups = sorted((kept + flat)[: self.prompts_per_step], key=lambda group: group.id)
        batch = from_rows([row for group in groups for row in group.rows])
        # Only now, so that a state saved after a failed step has no task both heard of and still to be run.
        for group in sorted(self._finished, key=lambda group: group.id):
            report_rewards(self.tasks, self._undelivered.pop(group.id).task, group.widest_rewards)
        self.trainer_state.global_step += 1
        return batch

    @property
    def metrics(self) -> dict[str, float]:
        """What the latest batch does not show itself: skipped prompts, failed calls and missing scores."""
        return dict(self.failures.counts)

    def state_dict(self) -> dict[str, Any]:
        """The position in the tasks, and that of each task which was drawn and is not yet in a batch."""
        return {
            "tasks": self.tasks.state_dict(),
            "undelivered": [draw.position for draw in self._undelivered.values()],
            "undelivered_ids": list(self._undelivered),
            "next_id": self._next_id,
            "steps": self.trainer_state.global_step,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the state of any kind of collector. Its undelivered tasks are run first, from their start."""
        state, self._undelivered, self._again = copy.deepcopy(state), {}, []
        # In a state without ids, tasks keep their own.
        for position, number in itertools.zip_longest(state["undelivered"], state.get("undelivered_ids", ())):
            self.tasks.load_state_dict(position)
            self._again.append(self._draw_new(number or 0))
        self._next_id = state.get("next_id", max(self._again, default=-1) + 1)
        self.tasks.load_state_dict(state["tasks"])
        self.trainer_state.global_step = state["steps"]

    def close(self) -> None:
        """Drop the open episodes, and close the engine."""
        self.runner.close()
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _round(self, count: int) -> list[Group]:
        """``count`` groups that have rows."""
        groups: list[Group] = []
        while len(groups) < count:
            ended = self._collect(count - len(groups))
            self.failures.add(ended)
            self._finished += ended
            groups += [group for group in ended if group.rows and not group.failures.keys() & self.failures.unproven]
        return groups

    def _collect(self, count: int) -> list[Group]:
        return self.runner.run([self._draw() for _ in range(count)])

    def _draw(self) -> Task:
        """The next task, under an id that no other has had. The id also names the random streams of its samples."""
        if self._again:
            number = self._again.pop(0)
        else:
            number = self._draw_new(self._next_id)
            self._next_id = number + 1
        task = self._undelivered[number].task
        return task if task.id == number else replace(task, id=number)

    def _draw_new(self, least_id: int) -> int:
        if bookmark := getattr(self.tasks, "bookmark", None):
            task, position = self.tasks.draw(), bookmark()
        else:
            position, task = copy.deepcopy(self.tasks.state_dict()), self.tasks.draw()
        self._undelivered[number := max(task.id, least_id)] = _Draw(task, position)
        return number

    def _make_runner(self) -> EpisodeRunner:
        return EpisodeRunner(self.engine, self.settings)
