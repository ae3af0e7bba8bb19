"""The workers' engines as one engine, and their episode runners as one runner."""

from __future__ import annotations

from rlkit.collectors.ray.pool import WorkerPool
from rlkit.engines.engine import Engine, Finished, Request
from rlkit.episodes import EpisodeRunner, Group, RolloutSettings
from rlkit.models import Policy
from rlkit.tasks import Task


class RayEngine(Engine):
    """Samples single turns on the workers, as evaluation needs, and sends them the policy's weights."""

    def __init__(self, policy: Policy, pool: WorkerPool) -> None:
        super().__init__(policy)
        self.pool, self.context_length = pool, pool.context_length

    def abort(self, request: Request) -> None:
        self.pool.abort(request)

    def close(self) -> None:
        self.pool.close()

    def _add(self, request: Request) -> None:
        self.pool.add(request)

    def _step(self) -> Finished:
        if not self.pool.answers:
            self.pool.exchange()
        answers, self.pool.answers = self.pool.answers, []
        return answers

    def _load_weights(self) -> None:
        self.pool.publish(self.policy)


class RayRunner(EpisodeRunner):
    """Has the workers run whole groups, with their envs and rewards."""

    def __init__(self, engine: Engine, settings: RolloutSettings, pool: WorkerPool) -> None:
        super().__init__(engine, settings)
        self.pool, self.trainer_state = pool, pool.trainer_state

    def start(self, task: Task) -> None:
        self.pool.start(task)
        self.open += 1

    def poll(self) -> list[Group]:
        self.pool.exchange()
        groups, self.pool.groups = self.pool.groups, []
        self.open -= len(groups)
        return groups

    def cancel(self) -> None:
        self.pool.cancel()
        self.open = 0
