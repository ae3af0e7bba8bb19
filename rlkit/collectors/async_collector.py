"""Batches of scored episodes, collected while the learner works."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from typing import Any

import torch
from tensordict import TensorDict

from rlkit import background
from rlkit.collectors.backlog import Backlog
from rlkit.collectors.collector import Collector
from rlkit.collectors.shared_engine import SharedEngine
from rlkit.distributed import ranks
from rlkit.engines import Engine, Generation, Request
from rlkit.episodes import EpisodeRunner, Group
from rlkit.episodes.runner import expect_engine
from rlkit.errors import InputError, RunError
from rlkit.tasks import TaskSource


class AsyncCollector(Collector):
    """A ``Collector`` that generates ahead of the learner, on a thread. Each ``next`` gives the engine the current
    weights.

    Args:
        tasks: Where the prompts, envs and rewards come from.
        engine: Any engine. Evaluate through the attribute ``engine``, which shares it with the open episodes.
        prompts_per_step: Groups in a batch.
        max_staleness: The most steps (batches) by which the weights that drew a token may be behind.
        timeout: Seconds after which a step of the engine counts as hung.
        settings: As for ``Collector``.
    """

    def __init__(
        self,
        tasks: TaskSource,
        engine: Engine,
        prompts_per_step: int = 8,
        *,
        max_staleness: int = 1,
        timeout: float = 600.0,
        **settings: Any,
    ) -> None:
        if max_staleness < 0 or not 0 < timeout <= 1e6:
            raise InputError(
                f"max_staleness must be 0 or more and timeout in (0, 1e6], not {max_staleness} and {timeout}."
            )
        expect_engine(engine)
        self.max_staleness = max_staleness
        self._engine, self._lock = engine, _PriorityLock(timeout)
        self._answers: dict[Request, Generation] = {}
        super().__init__(tasks, SharedEngine(engine, self._answers, self._lock), prompts_per_step, **settings)
        engine.follows = False
        self._backlog = Backlog(prompts_per_step, max_staleness)
        self._arrivals: list[Group] = []
        self._versions: list[int] = []
        self._metrics: dict[str, float] = {}
        self._idle, self._idle_since = 0.0, math.inf
        self._has_work = threading.Event()
        self._wakeup: Future[None] = Future()
        self._closed = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="rlkit-collector", daemon=True)
        self._thread.start()

    def __next__(self) -> TensorDict:
        started, version = time.perf_counter(), self.engine.policy.version
        if not self._versions or self._versions[-1] != version:
            self._versions.append(version)
        batch = super().__next__()
        tokens = batch["tokens"]
        oldest = tokens["policy_version"].masked_fill(~tokens["sampled"], version).amin(1)
        staleness = [len(self._versions) - bisect.bisect(self._versions, drawn) for drawn in oldest.tolist()]
        self._metrics = {
            "staleness/mean": sum(staleness) / len(staleness),
            "staleness/max": max(staleness),
            "time/learner_idle": time.perf_counter() - started,
            "time/collector_idle": self._idle,
        }
        self._idle = 0.0
        return batch

    @property
    def metrics(self) -> dict[str, float]:
        """Also the staleness of the latest batch's rows, and the seconds for which each side waited for the other."""
        return super().metrics | self._metrics

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self._lock:
            self.runner.cancel()
            self._backlog, self._arrivals, self._versions = Backlog(self.prompts_per_step, self.max_staleness), [], []
        super().load_state_dict(state)

    def close(self) -> None:
        """Stop the thread, drop the open episodes, and close the engine."""
        if self._closed:
            return
        self._closed = True
        self._has_work.set()
        try:
            self._thread.join(min(self._lock.timeout, 30))
            if not self._thread.is_alive():
                self.runner.close()
                background.wait([], 0)  # The envs that the thread asked to have closed.
        finally:
            self._engine.close()

    def _make_runner(self) -> EpisodeRunner:
        view = SharedEngine(self._engine, self._answers)
        view.follows = False
        return EpisodeRunner(view, self.settings)

    def _collect(self, count: int) -> list[Group]:
        step = self.trainer_state.global_step
        ranks.on_each(self._check)
        with self._lock:
            self._engine.sync()
            for _ in range(self._backlog.room(count)):
                task = self._draw()
                if task.id % ranks.count() == ranks.index():  # Ranks share the episodes, and keep the same backlog.
                    self.runner.start(task)
                self._backlog.start(task.id, step)
            self._idle += max(0.0, time.perf_counter() - self._idle_since)
            self._idle_since = math.inf
            self._has_work.set()
        while True:
            for group in itertools.chain(*ranks.on_each(self._take_arrivals)):
                self._backlog.finish(group)
            if groups := self._backlog.take(count, step):
                return groups
            background.wait([self._wakeup], 1.0 if ranks.count() == 1 else 0.02)
            if not self._wakeup.done():
                with self._lock:  # This times out if the thread hangs.
                    pass

    def _take_arrivals(self) -> list[Group]:
        self._wakeup = Future()
        self._check()
        return [self._arrivals.pop() for _ in range(len(self._arrivals))]

    def _check(self) -> None:
        if self._error is not None:
            raise self._error
        if self._closed:
            raise RunError("The collector is closed.")

    def _notify(self) -> None:
        with contextlib.suppress(InvalidStateError):
            self._wakeup.set_result(None)

    def _run(self) -> None:
        background.leave_calls_to_main()
        try:
            if (device := self.engine.policy.device).type == "cuda":
                torch.cuda.set_device(device)
            while self._has_work.wait() and not self._closed:
                with self._lock.low_priority():
                    if groups := self.runner.poll():
                        self._arrivals.extend(groups)
                        self._notify()
                    if not self.runner.open:
                        self._idle_since = time.perf_counter()
                        self._has_work.clear()
                if self._closed:  # It may have been set just before the event was cleared.
                    return
        except BaseException as error:
            self._error = error
            self._notify()


class _PriorityLock:
    """A lock that the learner's thread gets next. With a plain one, the busy thread would take it again at once."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._lock, self._gate = threading.Lock(), threading.Lock()

    def __enter__(self) -> None:
        with self._gate:
            if not self._lock.acquire(timeout=self.timeout):
                raise RunError(
                    f"The engine has not ended a step in {self.timeout:g} s, so it can take no new weights. "
                    "If it is only slow, raise --worker_timeout."
                )

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    @contextlib.contextmanager
    def low_priority(self) -> Iterator[None]:
        """For the background: after the learner, and without a time limit."""
        with self._gate:
            pass
        with self._lock:
            yield
