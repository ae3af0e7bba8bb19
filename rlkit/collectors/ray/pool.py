"""Ray workers as one engine. Each job is kept until its result is back, so that a lost worker loses none."""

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

from rlkit.collectors.group import Group
from rlkit.collectors.ray.cluster import connected
from rlkit.collectors.ray.worker import MakeEngine, Orders, Worker
from rlkit.collectors.rollout import Rollout
from rlkit.engines.engine import Engine, Finished, Request
from rlkit.envs import Task
from rlkit.errors import InputError, RunError, import_extra
from rlkit.models import Policy

logger = logging.getLogger(__name__)

_MOST_SHARED = 128


@dataclass(eq=False)
class _Seat:
    """A place for a worker, with its jobs: tasks as in ``Orders``, and requests. It has one call open at most."""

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


class RayPool(Engine):
    """Gives each task or request to the worker that has fewest. ``RayCollector`` describes the arguments.

    Attributes:
        groups: Those that have finished, for the caller to take.
        restarts: How many workers have been replaced.
    """

    def __init__(
        self,
        policy: Policy,
        makers: Sequence[MakeEngine],
        rollout: Rollout,
        address: str | None,
        resources: Mapping[str, float],
        timeout: float,
        max_restarts: int,
    ) -> None:
        super().__init__(policy)
        self.resources, self.timeout, self.max_restarts = dict(resources), timeout, max_restarts
        self.trainer_state = TrainerState()
        self.groups: list[Group] = []
        self.restarts = 0
        self._ray = import_extra("ray", "ray")
        self._seats = [_Seat(number) for number in range(len(makers))]
        self._numbers = itertools.count()
        self._answers: Finished = []
        self._shared: dict[int, tuple[Any, Any]] = {}
        self._weights: Any = None
        with contextlib.ExitStack() as exits:
            if exits.enter_context(connected(address)):
                self._check_resources()
            exits.callback(self._stop_workers)
            saved = io.BytesIO()
            torch.save(policy, saved, pickle_module=self._ray.cloudpickle)
            self._saved_policy = self._ray.put(saved.getvalue())
            self._settings = [self._put((make, rollout), "The engine's maker") for make in makers]
            for seat in self._seats:
                self._launch(seat)
            while not all(seat.ready for seat in self._seats):
                self.exchange()
            self._exits = exits.pop_all()

    def start(self, task: Task) -> None:
        """Begin a group."""
        bare = self._put(replace(task, env=None, rubric=None), task.origin)
        self._assign((bare, self._share(task.env, "The env"), self._share(task.rubric, "A reward")))

    def cancel(self) -> None:
        """Drop all open groups."""
        self.groups = []
        for seat in self._seats:
            seat.cancel = True
            seat.jobs = {number: job for number, job in seat.jobs.items() if isinstance(job, Request)}

    def abort(self, request: Request) -> None:
        self._answers = [answer for answer in self._answers if answer[0] is not request]
        for seat in self._seats:
            seat.jobs = {number: job for number, job in seat.jobs.items() if job is not request}

    def exchange(self) -> None:
        """Call the workers that have jobs, wait briefly for an answer, and replace those that are dead or late."""
        for seat in self._seats:
            if seat.call is None and seat.jobs:
                self._send(seat)
        busy = [seat for seat in self._seats if seat.call is not None]
        calls = [seat.call for seat in busy]
        self._ray.wait(calls, timeout=0.02)
        answered, _ = self._ray.wait(calls, num_returns=len(calls), timeout=0)
        for seat in busy:
            if seat.call in answered:
                self._receive(seat)
            elif time.monotonic() > seat.deadline:
                late = "gave no answer" if seat.ready else f"did not start, with {self.resources},"
                self._replace(seat, f"{late} within {self.timeout:g} s (--worker_timeout)")

    def close(self) -> None:
        self._exits.close()

    def _add(self, request: Request) -> None:
        self._assign(request)

    def _step(self) -> Finished:
        if not self._answers:
            self.exchange()
        answers, self._answers = self._answers, []
        return answers

    def _load_weights(self) -> None:
        """Waits for no worker: each fetches the weights with its next orders."""
        trainable = ((name, weight) for name, weight in self.policy.named_parameters() if weight.requires_grad)
        self._weights = self._ray.put({name: weight.detach().cpu().numpy() for name, weight in trainable})

    def _assign(self, job: Any) -> None:
        seat, number = min(self._seats, key=lambda seat: (not seat.ready, len(seat.jobs))), next(self._numbers)
        seat.jobs[number] = job
        seat.unsent.append(number)

    def _send(self, seat: _Seat) -> None:
        orders = Orders(self.version, self._weights, self.trainer_state, seat.cancel)
        for number in seat.unsent:
            if (job := seat.jobs.get(number)) is not None:
                (orders.requests if isinstance(job, Request) else orders.tasks)[number] = job
        seat.unsent, seat.cancel = [], False
        seat.call, seat.deadline = seat.actor.work.remote(orders), time.monotonic() + self.timeout

    def _receive(self, seat: _Seat) -> None:
        call, seat.call = seat.call, None
        try:
            results = self._ray.get(call)
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError | RunError):
                raise type(error.cause)(f"{seat}: {error.cause}") from error
            raise RunError(f"{seat} failed:\n{error.traceback_str}") from error
        except self._ray.exceptions.RayError as error:
            self._replace(seat, f"died ({textwrap.shorten(str(error), 500)})")
            return
        if not seat.ready:
            seat.ready, self.context_length = True, results
            return
        for number, result in results.items():
            seat.failures = 0
            if isinstance(job := seat.jobs.pop(number, None), Request):
                self._answers.append((job, result))
            elif job is not None:
                self.groups.append(result)

    def _replace(self, seat: _Seat, cause: str) -> None:
        self._ray.kill(seat.actor)
        seat.call, seat.ready = None, False
        seat.failures += 1
        if seat.failures > self.max_restarts:
            raise RunError(
                f"{seat} {cause}. It was restarted {self.max_restarts} times in a row (--ray_max_restarts) "
                "and finished nothing."
            )
        logger.warning("%s %s. Restarting it, to do its %d jobs again.", seat, cause, len(seat.jobs))
        self.restarts += 1
        seat.unsent = list(seat.jobs)
        self._launch(seat)

    def _launch(self, seat: _Seat) -> None:
        others = self.resources.copy()
        cpus, gpus = others.pop("CPU"), others.pop("GPU")
        seat.actor = self._ray.remote(num_cpus=cpus, num_gpus=gpus, resources=others)(Worker).remote()
        modules = {name: module for name, module in sys.modules.copy().items() if "." not in name}
        # Through __dict__, since asking a lazy module for an attribute may import it.
        files = {name: file for name, m in modules.items() if (file := getattr(m, "__dict__", {}).get("__file__"))}
        parts = [self._saved_policy, self._settings[seat.number]]
        seat.call = seat.actor.set_up.remote(sys.path, files, parts, cpus)
        seat.deadline = time.monotonic() + self.timeout

    def _stop_workers(self) -> None:
        try:
            if calls := [seat.actor.close.remote() for seat in self._seats if seat.ready]:
                self._ray.wait(calls, num_returns=len(calls), timeout=10)
        finally:
            for seat in self._seats:
                if seat.actor is not None:
                    self._ray.kill(seat.actor)

    def _check_resources(self) -> None:
        for name, each in self.resources.items():
            if each * len(self._seats) > (there := self._ray.cluster_resources().get(name, 0)):
                raise InputError(
                    f"{len(self._seats)} Ray workers need {each:g} {name} each, and this machine has {there:g}. "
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
