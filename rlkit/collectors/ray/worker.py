"""What runs in a Ray actor: an episode runner, with its own policy, engine and envs."""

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

from rlkit.collectors.shared_engine import SharedEngine
from rlkit.engines import Engine, Generation, Request
from rlkit.episodes import EpisodeRunner, Group
from rlkit.errors import import_extra
from rlkit.models import Policy
from rlkit.process import tune_process
from rlkit.tasks import Task

MakeEngine = Callable[[Policy], Engine]
_SECONDS_PER_CALL = 0.1


@dataclass
class Jobs:
    """What one call sends to a worker. A job has a number, under which its result comes back.

    Attributes:
        version: The policy version to hold before any of these jobs starts.
        weights: A reference to its trainable weights, by name.
        trainer_state: For rewards.
        cancel: Drop the open groups first.
        tasks: Groups to run. Each is a reference to the bare task, and references to its env, agent and rubric.
        requests: Single turns to sample.
    """

    version: int | None
    weights: Any
    trainer_state: Any
    cancel: bool = False
    tasks: dict[int, tuple[Any, dict[str, Any]]] = field(default_factory=dict)
    requests: dict[int, Request] = field(default_factory=dict)


class Worker:
    """Works only inside calls, on the actor's main thread: rewards may use signals, and a hang shows as a late call."""

    def set_up(self, path: list[str], files: Mapping[str, str], parts: list[Any], cpus: float) -> int | None:
        """Returns the engine's context length.

        Args:
            path: The learner's ``sys.path``.
            files: The file of each of its top-level modules.
            parts: References to the saved policy, and to the ``MakeEngine`` with the settings. In a list, since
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
        make_engine, settings = ray.get(parts[1])
        self.engine: Engine = make_engine(self.policy)
        answers: dict[Request, Generation] = {}
        self.runner = EpisodeRunner(SharedEngine(self.engine, answers), settings)
        self.eval_engine = SharedEngine(self.engine, answers)
        self._version: int | None = None
        self._groups: dict[int, int] = {}
        self._requests: dict[Request, int] = {}
        return self.engine.context_length

    def work(self, jobs: Jobs) -> dict[int, Group | Generation]:
        """Take the jobs, work for a short while, and return the jobs that ended."""
        if jobs.cancel:
            self.runner.cancel()
            self._groups.clear()
        if jobs.version is not None and jobs.version != self._version:
            with torch.no_grad():
                for name, values in self._get(jobs.weights).items():
                    self.policy.get_parameter(name).copy_(torch.tensor(values))
            self._version = self.policy.version = jobs.version
        vars(self.runner.trainer_state).update(vars(jobs.trainer_state))
        for number, (bare, shared) in jobs.tasks.items():
            task: Task = replace(self._get(bare), **{name: self._get_once(part) for name, part in shared.items()})
            self._groups[task.id] = number
            self.runner.start(task)
        for number, request in jobs.requests.items():
            self._requests[request] = number
            self.eval_engine.add(request)
        results: dict[int, Group | Generation] = {}
        until = time.monotonic() + _SECONDS_PER_CALL
        while (self._groups or self._requests) and time.monotonic() < until:
            if self._groups:
                results |= {self._groups.pop(group.id): group for group in self.runner.poll()}
            if self._requests:
                results |= {self._requests.pop(request): answer for request, answer in self.eval_engine.step()}
        return results

    def close(self) -> None:
        self.runner.close()
        self.engine.close()


@dataclass
class _ByFile:
    """Imports what the learner loaded by its path, such as a ``file.py:name``, under the same module name."""

    files: Mapping[str, str]

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, self.files[name]) if name in self.files else None
