"""A pool of Ray workers. Each job is kept until its result is back, so that a lost worker loses none."""

from __future__ import annotations

import contextlib
import io
import itertools
import logging
import sys
import textwrap
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers.trainer_callback import TrainerState

from rlkit.collectors.ray.cluster import connected
from rlkit.collectors.ray.worker import Jobs, MakeEngine, Worker
from rlkit.engines.engine import Finished, Request
from rlkit.episodes import Group, RolloutSettings
from rlkit.errors import InputError, RunError, import_extra
from rlkit.models import Policy
from rlkit.tasks import Task

logger = logging.getLogger(__name__)

_MOST_SHARED = 128


@dataclass(eq=False)
class _WorkerSlot:
    """A place for a worker, with its jobs: tasks as in ``Jobs``, and requests. It has one call open at most."""

    number: int
    actor: Any = None
    call: Any = None
    deadline: float = 0.0
    ready: bool = False
    cancel: bool = False
    failures: int = 0
    jobs: dict[int, Any] = field(default_factory=dict)
    unsent: list[int] = field(default_factory=list)

    def __str__(self) -> str:
        return f"Ray worker {self.number}"


class WorkerPool:
    """Gives each task or request to the worker that has fewest. ``RayCollector`` describes the arguments.

    Attributes:
        groups: Those that have finished, for the caller to take.
        answers: The same for requests.
        context_length: That of the workers' engines.
        restarts: How many workers have been replaced.
    """

    def __init__(
        self,
        policy: Policy,
        makers: Sequence[MakeEngine],
        settings: RolloutSettings,
        address: str | None,
        resources: Mapping[str, float],
        timeout: float,
        max_restarts: int,
    ) -> None:
        self.resources, self.timeout, self.max_restarts = dict(resources), timeout, max_restarts
        self.trainer_state = TrainerState()
        self.groups: list[Group] = []
        self.answers: Finished = []
        self.context_length: int | None = None
        self.restarts = 0
        self._ray = import_extra("ray", "ray")
        self._slots = [_WorkerSlot(number) for number in range(len(makers))]
        self._numbers = itertools.count()
        self._shared: dict[int, tuple[Any, Any]] = {}
        self._weights: Any = None
        self._version: int | None = None
        with contextlib.ExitStack() as exits:
            if exits.enter_context(connected(address)):
                self._check_resources()
            exits.callback(self._stop_workers)
            saved = io.BytesIO()
            torch.save(policy, saved, pickle_module=self._ray.cloudpickle)
            self._saved_policy = self._ray.put(saved.getvalue())
            self._settings = [self._put((make, settings), "The engine's maker") for make in makers]
            for slot in self._slots:
                self._launch(slot)
            while not all(slot.ready for slot in self._slots):
                self.exchange()
            self._exits = exits.pop_all()

    def start(self, task: Task) -> None:
        """Begin a group."""
        bare = self._put(replace(task, env=None, agent=None, rubric=None, drawn_from=None), task.origin)
        names = {"env": "The env", "agent": "The agent", "rubric": "A reward"}
        self._assign((bare, {field: self._share(getattr(task, field), name) for field, name in names.items()}))

    def cancel(self) -> None:
        """Drop all open groups."""
        self.groups = []
        for slot in self._slots:
            slot.cancel = True
            slot.jobs = {number: job for number, job in slot.jobs.items() if isinstance(job, Request)}

    def add(self, request: Request) -> None:
        """Begin a single turn."""
        self._assign(request)

    def abort(self, request: Request) -> None:
        self.answers = [answer for answer in self.answers if answer[0] is not request]
        for slot in self._slots:
            slot.jobs = {number: job for number, job in slot.jobs.items() if job is not request}

    def exchange(self) -> None:
        """Call the workers that have jobs, wait briefly for an answer, and replace those that are dead or late."""
        for slot in self._slots:
            if slot.call is None and slot.jobs:
                self._send(slot)
        busy = [slot for slot in self._slots if slot.call is not None]
        calls = [slot.call for slot in busy]
        self._ray.wait(calls, timeout=0.02)
        answered, _ = self._ray.wait(calls, num_returns=len(calls), timeout=0)
        for slot in busy:
            if slot.call in answered:
                self._receive(slot)
            elif time.monotonic() > slot.deadline:
                late = "gave no answer" if slot.ready else f"did not start, with {self.resources},"
                self._replace(slot, f"{late} within {self.timeout:g} s (--worker_timeout)")

    def publish(self, policy: Policy) -> None:
        """Make the policy's present weights those of all later jobs. Each worker fetches them with its next call."""
        trainable = ((name, weight) for name, weight in policy.named_parameters() if weight.requires_grad)
        self._weights = self._ray.put({name: weight.detach().cpu().numpy() for name, weight in trainable})
        self._version = policy.version

    def close(self) -> None:
        self._exits.close()

    def _assign(self, job: Any) -> None:
        slot, number = min(self._slots, key=lambda slot: (not slot.ready, len(slot.jobs))), next(self._numbers)
        slot.jobs[number] = job
        slot.unsent.append(number)

    def _send(self, slot: _WorkerSlot) -> None:
        jobs = Jobs(self._version, self._weights, self.trainer_state, slot.cancel)
        for number in slot.unsent:
            if (job := slot.jobs.get(number)) is not None:
                (jobs.requests if isinstance(job, Request) else jobs.tasks)[number] = job
        slot.unsent, slot.cancel = [], False
        slot.call, slot.deadline = slot.actor.work.remote(jobs), time.monotonic() + self.timeout

    def _receive(self, slot: _WorkerSlot) -> None:
        call, slot.call = slot.call, None
        try:
            results = self._ray.get(call)
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError | RunError):
                raise type(error.cause)(f"{slot}: {error.cause}") from error
            raise RunError(f"{slot} failed:\n{error.traceback_str}") from error
        except self._ray.exceptions.RayError as error:
            self._replace(slot, f"died ({textwrap.shorten(str(error), 500)})")
            return
        if not slot.ready:
            slot.ready, self.context_length = True, results
            return
        for number, result in results.items():
            slot.failures = 0
            if isinstance(job := slot.jobs.pop(number, None), Request):
                self.answers.append((job, result))
            elif job is not None:
                self.groups.append(result)

    def _replace(self, slot: _WorkerSlot, cause: str) -> None:
        self._ray.kill(slot.actor)
        slot.call, slot.ready = None, False
        slot.failures += 1
        if slot.failures > self.max_restarts:
            raise RunError(
                f"{slot} {cause}. It was restarted {self.max_restarts} times in a row (--ray_max_restarts) "
                "and finished nothing."
            )
        logger.warning("%s %s. Restarting it, to do its %d jobs again.", slot, cause, len(slot.jobs))
        self.restarts += 1
        slot.unsent = list(slot.jobs)
        self._launch(slot)

    def _launch(self, slot: _WorkerSlot) -> None:
        others = self.resources.copy()
        cpus, gpus = others.pop("CPU"), others.pop("GPU")
        slot.actor = self._ray.remote(num_cpus=cpus, num_gpus=gpus, resources=others)(Worker).remote()
        modules = {name: module for name, module in sys.modules.copy().items() if "." not in name}
        # Through __dict__, since asking a lazy module for an attribute may import it.
        files = {name: file for name, m in modules.items() if (file := getattr(m, "__dict__", {}).get("__file__"))}
        parts = [self._saved_policy, self._settings[slot.number]]
        slot.call = slot.actor.set_up.remote(sys.path, files, parts, cpus)
        slot.deadline = time.monotonic() + self.timeout

    def _stop_workers(self) -> None:
        try:
            if calls := [slot.actor.close.remote() for slot in self._slots if slot.ready]:
                self._ray.wait(calls, num_returns=len(calls), timeout=10)
        finally:
            for slot in self._slots:
                if slot.actor is not None:
                    self._ray.kill(slot.actor)

    def _check_resources(self) -> None:
        for name, each in self.resources.items():
            if each * len(self._slots) > (there := self._ray.cluster_resources().get(name, 0)):
                raise InputError(
                    f"{len(self._slots)} Ray workers need {each:g} {name} each, and this machine has {there:g}. "
                    "Lower --ray_workers or --ray_resources, or give a cluster with --ray_address."
                )

    def _share(self, part: Any, what: str) -> Any:
        """A reference that is the same for all tasks: a rubric may hold a model, which should travel once."""
        entry = self._shared.pop(id(part), None) or (part, self._put(part, what))
        self._shared[id(part)] = entry
        if len(self._shared) > _MOST_SHARED:
            del self._shared[next(iter(self._shared))]
        return entry[1]

    def _put(self, value: Any, what: str) -> Any:
        try:
            return self._ray.put(value)
        except TypeError as error:
            raise InputError(
                f"{what} cannot be sent to Ray workers: {error.__cause__ or error}. "
                "Define it at the top level of a file, and open locks and connections there."
            ) from error
