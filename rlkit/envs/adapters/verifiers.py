"""verifiers' tasksets. Its pins conflict with rlkit's, so it runs in a process of its own, from a venv of its own."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hashlib
import itertools
import json
import os
import shutil
import subprocess
import threading
from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlkit import background
from rlkit.errors import InputError, RunError
from rlkit.tasks.splits import as_tasks, is_train
from rlkit.tasks.task import Task
from rlkit.tasks.tasks import Tasks


def verifiers_tasks(
    split: str = "train",
    seed: int = 0,
    *,
    taskset: str,
    python: str,
    options: Mapping[str, Any] | None = None,
    eval_options: Mapping[str, Any] | None = None,
    config: Mapping[str, Any] | None = None,
    size: int = 5000,
    max_concurrent: int = 32,
    allow_code: bool = False,
) -> Tasks:
    """The tasks of a verifiers taskset, played by its own harness and scored by its own rewards, all on this machine.

    Args:
        taskset: Its id: the name of a package that ``python`` can import.
        python: Of a venv that has verifiers 0.4, uv and the taskset.
        options: The taskset's own settings.
        eval_options: Those that differ for the test split. Without them, one task in ten is held out.
        config: The rest of verifiers' ``[env]`` block, such as ``{"agent": {"max_turns": 4}}``.
        size: How many tasks to take of an endless taskset.
        max_concurrent: Episodes at once. Each is at least one process.
        allow_code: Accept a harness that runs the model's commands outside any sandbox.
    """
    if (found := shutil.which(os.path.expanduser(python))) is None:
        raise InputError(f"There is no Python at {python}. Name that of the venv which has verifiers.")
    if size < 1 or max_concurrent < 1:
        raise InputError(f"size and max_concurrent must be at least 1, not {size} and {max_concurrent}.")
    own = {**(options or {}), **({} if is_train(split) else eval_options or {}), "id": taskset}
    settings = {"config": {**(config or {}), "taskset": own}, "size": size, "allow_code": allow_code}
    agent = _Agent(os.path.abspath(found), json.dumps(settings), max_concurrent)
    try:
        rows = [row | {"task_index": index} for index, row in enumerate(agent.worker().tasks.result())]
    except RunError as error:
        raise InputError(f"verifiers cannot load {taskset}. {error}") from None
    if not eval_options:
        keys = sorted({row["task_key"] for row in rows}, key=lambda key: hashlib.sha256(key.encode()).digest())
        if len(keys) < 2:
            raise InputError(f"{taskset} has too few tasks to hold any out. Name the test split in eval_options.")
        held_out = set(keys[: max(1, len(keys) // 10)])
        rows = [row for row in rows if (row["task_key"] in held_out) != is_train(split)]
    return as_tasks(rows, split, seed, agent=agent)


@dataclass(frozen=True)
class _Agent:
    """Plain values, so that it can go to another process, which then starts a worker of its own."""

    python: str
    settings: str
    max_concurrent: int

    def worker(self) -> _Worker:
        return _worker(self, os.getpid())

    async def __call__(self, task: Task, endpoint: Any) -> Any:
        order = {"index": task.row["task_index"], "base_url": endpoint.base_url, "api_key": endpoint.api_key}
        seats = await asyncio.wrap_future(background.run_async(self.worker().play(order, task.row["task_key"])))
        return seats[""] if "" in seats else {endpoint.as_role(seat).role: each for seat, each in seats.items()}


class _Worker:
    """The process. It ends when this one does, since its input then closes.

    Attributes:
        tasks: A row for each.
    """

    def __init__(self, agent: _Agent) -> None:
        # -P, or the modules beside the script would hide the packages that they are named after.
        command = [agent.python, "-P", str(Path(__file__).with_name("verifiers_worker.py"))]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
        )
        self.tasks: Future[Any] = Future()
        self._waiting, self._ids, self._ended = {0: self.tasks}, itertools.count(1), ""
        self._places = asyncio.Semaphore(agent.max_concurrent)
        threading.Thread(target=self._read, name="rlkit-verifiers", daemon=True).start()
        self._send(agent.settings)

    async def play(self, order: dict[str, Any], key: str) -> Any:
        with background.off_the_clock():
            rows = await asyncio.shield(asyncio.wrap_future(self.tasks))
            await self._places.acquire()
        number = next(self._ids)
        self._waiting[number] = result = Future[Any]()
        try:
            if self._ended:
                raise RunError(self._ended)
            if [row["task_key"] for row in rows[order["index"] :][:1]] != [key]:
                raise RunError("The taskset gives other tasks in each process. Seed whatever its load() draws.")
            self._send(json.dumps(order | {"id": number}))
            return await asyncio.wrap_future(result)
        finally:
            self._places.release()
            if self._waiting.pop(number, None):
                self._send(json.dumps({"id": number}))

    def _send(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # The reader reports its end.
            print(line, file=self._process.stdin, flush=True)

    def _read(self) -> None:
        for line in self._process.stdout or ():
            self._settle(**json.loads(line))
        self._ended = f"verifiers' process ended with status {self._process.wait()}."
        for number in list(self._waiting):
            self._settle(number, error=self._ended)

    def _settle(self, id: int, result: Any = None, error: str = "") -> None:
        with contextlib.suppress(KeyError, InvalidStateError):
            future = self._waiting.pop(id)
            future.set_exception(RunError(error)) if error else future.set_result(result)


@functools.cache
def _worker(agent: _Agent, process: int) -> _Worker:
    return _Worker(agent)
