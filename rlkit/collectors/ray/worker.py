"""What runs in a Ray actor: a player, with its own policy, engine and envs."""

from __future__ import annotations

import functools
import importlib.util
import io
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib.machinery import ModuleSpec
from typing import Any

import torch

from rlkit.collectors.group import Group
from rlkit.collectors.player import Player
from rlkit.collectors.shared_engine import SharedEngine
from rlkit.engines import Engine, Generation, Request
from rlkit.envs import Task
from rlkit.errors import import_extra
from rlkit.models import Policy
from rlkit.process import tune_process

MakeEngine = Callable[[Policy], Engine]
_SECONDS_PER_CALL = 0.1


@dataclass
class Orders:
    """One call's news for a worker. A job has a number, under which its result comes back.

    Attributes:
        version: The policy version to hold before any of these jobs starts.
        weights: A reference to its trainable weights, by name.
        trainer_state: For rewards.
        cancel: Drop the open groups first.
        tasks: Groups to play. Each is a reference to the task, without its env and rubric, and references to those.
        requests: Single turns to sample.
    """

    version: int | None
    weights: Any
    trainer_state: Any
    cancel: bool = False
    tasks: dict[int, tuple[Any, Any, Any]] = field(default_factory=dict)
    requests: dict[int, Request] = field(default_factory=dict)


class Worker:
    """Works only inside calls, on the actor's main thread: rewards may use signals, and a hang shows as a late call."""

    def set_up(self, path: list[str], files: Mapping[str, str], parts: list[Any], cpus: float) -> int | None:
        """Returns the engine's context length.

        Args:
            path: The learner's ``sys.path``.
            files: The file of each of its top-level modules.
            parts: References to the saved policy, and to the ``MakeEngine`` with the ``Rollout``. In a list, since
                Ray would unpickle a bare one before its module can be found.
            cpus: The worker's share.
        """
        sys.path += [folder for folder in path if folder not in sys.path]
        sys.meta_path.append(_ByFile(files))
        torch.set_num_threads(max(1, int(cpus)))
        tune_process()
        ray = import_extra("ray", "ray")
        self._get, self._get_once = ray.get, functools.lru_cache(128)(ray.get)
        device = "cuda:0" if ray.get_gpu_ids() else "cpu"
        self.policy: Policy = torch.load(io.BytesIO(ray.get(parts[0])), map_location=device, weights_only=False)
        make_engine, rollout = ray.get(parts[1])
        self.engine: Engine = make_engine(self.policy)
        answers: dict[Request, Generation] = {}
        self.player, self.guest = (
            Player(SharedEngine(self.engine, answers), rollout),
            SharedEngine(self.engine, answers),
        )
        self._version: int | None = None
        self._groups: dict[int, int] = {}
        self._requests: dict[Request, int] = {}
        return self.engine.context_length

    def work(self, orders: Orders) -> dict[int, Group | Generation]:
        """Take the orders, work for a short while, and return the jobs that ended."""
        if orders.cancel:
            self.player.cancel()
            self._groups.clear()
        if orders.version is not None and orders.version != self._version:
            with torch.no_grad():
                for name, values in self._get(orders.weights).items():
                    self.policy.get_parameter(name).copy_(torch.tensor(values))
            self._version = self.policy.version = orders.version
        vars(self.player.trainer_state).update(vars(orders.trainer_state))
        for number, (bare, env, rubric) in orders.tasks.items():
            task: Task = replace(self._get(bare), env=self._get_once(env), rubric=self._get_once(rubric))
            self._groups[task.id] = number
            self.player.start(task)
        for number, request in orders.requests.items():
            self._requests[request] = number
            self.guest.add(request)
        results: dict[int, Group | Generation] = {}
        until = time.monotonic() + _SECONDS_PER_CALL
        while (self._groups or self._requests) and time.monotonic() < until:
            if self._groups:
                results |= {self._groups.pop(group.id): group for group in self.player.poll()}
            if self._requests:
                results |= {self._requests.pop(request): generation for request, generation in self.guest.step()}
        return results

    def close(self) -> None:
        self.player.cancel()
        self.engine.close()


@dataclass
class _ByFile:
    """Imports what the learner loaded by its path, such as a ``file.py:name``, under the same module name."""

    files: Mapping[str, str]

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, self.files[name]) if name in self.files else None
