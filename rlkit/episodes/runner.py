"""Runs many episodes against one engine, each at its own pace."""

from __future__ import annotations

import inspect
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from transformers.trainer_callback import TrainerState

from rlkit import background
from rlkit.chat import Renderer
from rlkit.distributed import ranks
from rlkit.engines import Engine, Request
from rlkit.episodes.agents.host import AgentHost
from rlkit.episodes.awaitables import Pending
from rlkit.episodes.clients import run_episode
from rlkit.episodes.group import Group, score
from rlkit.episodes.session import Session
from rlkit.episodes.settings import RolloutSettings
from rlkit.episodes.trace import Trace
from rlkit.errors import expect
from rlkit.tasks import Task

_Running = tuple[Coroutine[Any, Any, Any], Callable[[Any], None]]
"""A coroutine, and what takes its result."""


def expect_engine(engine: object) -> None:
    expect(engine, "abort", "an engine such as rlkit.LocalEngine(policy)")


class EpisodeRunner:
    """An event loop for episodes. It steps the engine on the calling thread, and resumes each whose wait is over.

    torch keeps its speed only while one thread uses it: a second team of OpenMP threads slows both.

    Attributes:
        open: How many groups have been started and not yet returned.
        trainer_state: What rewards get under this name.
    """

    def __init__(self, engine: Engine, settings: RolloutSettings) -> None:
        expect_engine(engine)
        self.engine, self.settings = engine, settings
        self.renderer = Renderer(
            engine.policy.processor or engine.policy.tokenizer, settings.raw_prompts, settings.chat_template_kwargs
        )
        self.trainer_state = TrainerState()
        self.open = 0
        self._host = AgentHost()
        self._sampling: dict[Request, _Running] = {}
        self._calling: dict[Pending, tuple[_Running, float]] = {}
        self._finished: list[Group] = []

    def run(self, tasks: Iterable[Task]) -> list[Group]:
        """Run the tasks to their end. Ranks share them out, and each gets all the groups, ordered by id."""
        if ranks.joined():  # Gathering the weights takes every rank, even one that has no task.
            self.engine.sync()
        shares = ranks.on_each(lambda: self._run(list(tasks)[ranks.index() :: ranks.count()]))
        return sorted((group for share in shares for group in share), key=lambda group: group.id)

    def _run(self, tasks: Iterable[Task]) -> list[Group]:
        groups: list[Group] = []
        try:
            for task in tasks:
                self.start(task)
            while self.open:
                groups += self.poll()
        finally:
            self.cancel()
        return groups

    def start(self, task: Task) -> None:
        """Begin a group. ``poll`` returns it when it has been scored."""
        self.open += 1
        self._play(task, Group(task.id), self.settings.min_generations or self.settings.num_generations)

    def _play(self, task: Task, group: Group, until: int) -> None:
        """Add episodes to a group until it has so many. If their rewards differ, go on to the full number."""
        size = self.settings.num_generations
        traces = [Trace(task, task.id * size + sample) for sample in range(len(group.rewards), until)]
        left = len(traces)

        def ended(_: None) -> None:
            nonlocal left
            left -= 1
            if not left:
                self._resume((score(traces, self.settings.sampling, self.trainer_state, group.roles), scored))

        def scored(part: Group) -> None:
            group.extend(part)
            if until < size and group.has_spread:
                self._play(task, group, size)
            else:
                self._finished.append(group)

        continues = task.env is not None or task.agent is not None or until < size
        for trace in traces:
            session = Session(trace, self.renderer, self.settings, self.engine.context_length, continues)
            self._resume((run_episode(session, self._host, self), ended))

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Drive one more coroutine of an episode. It may await only the engine."""
        self._resume((coroutine, lambda _: None))

    def drop(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """End a spawned coroutine that is waiting for the engine."""
        if inspect.getcoroutinestate(coroutine) == inspect.CORO_SUSPENDED:
            request = next(request for request, running in self._sampling.items() if running[0] is coroutine)
            del self._sampling[request]
            self.engine.abort(request)
            coroutine.close()

    def poll(self) -> list[Group]:
        """Work for a short while, and return the groups that are finished."""
        self._host.serve()
        while self._collect_calls():
            pass
        if self._sampling:
            answers = deque(self.engine.step())
            while answers:  # Each is let go at once, or the garbage collector would pass over all their tokens.
                request, generation = answers.popleft()
                if running := self._sampling.pop(request, None):  # An earlier answer may have had it dropped.
                    self._resume(running, generation)
        elif self._calling and not self._finished:
            background.wait([self._host.bell, *(call.future for call in self._calling)], 0.05)
        finished, self._finished = self._finished, []
        self.open -= len(finished)
        return finished

    def cancel(self) -> None:
        """Drop all open groups, and close their envs."""
        for request, (coroutine, _) in self._sampling.items():
            self.engine.abort(request)
            coroutine.close()
        for call, ((coroutine, _), _) in self._calling.items():
            call.future.cancel()
            coroutine.close()
        self._sampling, self._calling, self._finished, self.open = {}, {}, [], 0

    def close(self) -> None:
        """``cancel``, and stop the agents' server. It starts again when an agent needs it."""
        self.cancel()
        self._host.close()

    def _collect_calls(self) -> bool:
        """Resume the coroutines whose calls have ended, in the order of the calls. Returns whether there were any."""
        background.wait([], 0)
        for call, (_, started) in self._calling.items():
            if (patience := started + call.patience - time.monotonic()) > 0 and not call.future.done():
                background.wait([call.future], patience)
        now = time.monotonic()
        ended = [call for call in self._calling if call.future.done() or now > call.deadline]
        for call in ended:
            running, _ = self._calling.pop(call)
            if call.future.cancel():
                self._resume(running, error=background.Overdue())
            elif error := call.future.exception():
                self._resume(running, error=error)
            else:
                self._resume(running, call.future.result())
        return bool(ended)

    def _resume(self, running: _Running, value: Any = None, error: BaseException | None = None) -> None:
        coroutine, then = running
        try:
            awaited = coroutine.send(value) if error is None else coroutine.throw(error)
        except StopIteration as end:
            awaited, value = None, end.value
        if awaited is None:  # Outside the handler, or a reward's traceback would open with the StopIteration.
            then(value)
        elif isinstance(awaited, Request):
            self._sampling[awaited] = running
            self.engine.add(awaited)
        else:
            self._calling[awaited] = running, time.monotonic()
