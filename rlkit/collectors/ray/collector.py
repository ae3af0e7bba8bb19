"""Batches of scored episodes, run by Ray actors."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

from rlkit.collectors.async_collector import AsyncCollector
from rlkit.collectors.ray.pool import WorkerPool
from rlkit.collectors.ray.proxies import RayEngine, RayRunner
from rlkit.collectors.ray.worker import MakeEngine
from rlkit.engines import LocalEngine
from rlkit.episodes import EpisodeRunner
from rlkit.episodes.settings import make_settings
from rlkit.errors import InputError, expect
from rlkit.models import Policy
from rlkit.tasks import TaskSource


class RayCollector(AsyncCollector):
    """A collector whose engines, envs and rewards live in Ray actors. Tasks are drawn here.

    Args:
        tasks: Where the prompts, envs and rewards come from.
        policy: Each worker gets a copy once, and then the trainable weights of each version.
        prompts_per_step: Groups in a batch.
        workers: How many actors.
        make_engine: Called on each worker with its copy of the policy. Give one for each worker where they
            must differ: a server can follow only one.
        address: Of an existing cluster. By default, Ray is started on loopback and stopped by ``close``.
        resources: For each worker, under Ray's names: one ``"CPU"`` by default, and one ``"GPU"`` if the policy is
            on a GPU.
        timeout: Seconds after which a worker that has not started or answered counts as dead.
        max_restarts: How often in a row a worker is restarted without finishing anything.
        max_staleness: As for ``AsyncCollector``; 0 is synchronous.
        refills: As for ``Collector``.
        settings: As for ``Collector``.
    """

    def __init__(
        self,
        tasks: TaskSource,
        policy: Policy,
        prompts_per_step: int = 8,
        *,
        workers: int = 1,
        make_engine: MakeEngine | Sequence[MakeEngine] = LocalEngine,
        address: str | None = None,
        resources: Mapping[str, float] | None = None,
        timeout: float = 600.0,
        max_restarts: int = 3,
        max_staleness: int = 0,
        refills: int = 0,
        **settings: Any,
    ) -> None:
        expect(policy, "backbone", "the Policy, for which each worker makes its own engine")
        resources = {"CPU": 1, "GPU": int(policy.device.type == "cuda"), **(resources or {})}
        if workers < 1 or max_restarts < 0 or not timeout > 0:
            raise InputError(
                f"workers and timeout must be above 0, and max_restarts 0 or more, not {workers}, {timeout} and "
                f"{max_restarts}."
            )
        if not all(0 <= amount < math.inf for amount in resources.values()):
            raise InputError(f"A Ray worker's resources must be 0 or more, not {resources}.")
        makers = [make_engine] * workers if callable(make_engine) else make_engine
        if len(makers) != workers:
            raise InputError(f"make_engine has {len(makers)} functions for {workers} workers. Give one for each.")
        with contextlib.ExitStack() as exits:
            self.pool = WorkerPool(policy, makers, make_settings(**settings), address, resources, timeout, max_restarts)
            engine = exits.enter_context(RayEngine(policy, self.pool))
            super().__init__(tasks, engine, prompts_per_step, max_staleness=max_staleness, refills=refills, **settings)
            exits.pop_all()

    @property
    def metrics(self) -> dict[str, float]:
        """Also how many workers have been restarted since the collector was made."""
        return super().metrics | {"ray/restarts": self.pool.restarts}

    def _make_runner(self) -> EpisodeRunner:
        return RayRunner(self._engine, self.settings, self.pool)
