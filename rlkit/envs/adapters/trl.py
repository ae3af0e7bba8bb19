"""Classes written for TRL's ``environment_factory``."""

from __future__ import annotations

import inspect
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rlkit.chat import as_messages
from rlkit.envs.env import Step
from rlkit.envs.tools.tool_env import ToolEnv
from rlkit.errors import InputError, expect
from rlkit.pictures import as_pil
from rlkit.tasks.messages import Message
from rlkit.tasks.task import Task

Factory = Callable[[], Any]
_Instance = tuple[Any, ToolEnv | None]


class TRLEnv:
    """For ``Tasks(env=...)``. As in TRL, an instance serves one episode at a time, and is reset for the next.

    Its public methods are the model's tools. ``reset`` gets the row's columns, and what it returns is added to the
    prompt. ``get_reward``, if there is one, gives the reward. Reward functions get the instances as ``environments``.

    Args:
        environment_factory: Makes an instance. With a dict of them, a row's ``environment`` column picks one.
        tools: More tools, for every episode.
    """

    def __init__(self, environment_factory: Factory | Mapping[str, Factory], tools: Iterable[Any] = ()) -> None:
        self.environment_factory, self.more_tools = environment_factory, list(tools)
        self._idle: defaultdict[str | None, list[_Instance]] = defaultdict(list)
        for factory in (
            environment_factory.values() if isinstance(environment_factory, Mapping) else [environment_factory]
        ):
            expect(factory, "__call__", "an environment's class, or a function that makes an instance")

    def __call__(self) -> TRLEpisode:
        return TRLEpisode(self._take)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.environment_factory, self.more_tools)

    def _take(self, task: Task, columns: dict[str, Any]) -> tuple[_Instance, list[_Instance]]:
        """An instance that no episode has, and the list to which it goes back."""
        factory, name = self.environment_factory, None
        if isinstance(factory, Mapping):
            if (name := columns.pop("environment", None)) not in factory:
                raise InputError(f'{task.origin}: "environment" is {name!r:.80}, not one of: {", ".join(factory)}.')
            factory = factory[name]
        idle = self._idle[name]
        try:
            return idle.pop(), idle
        except IndexError:
            pass
        instance = factory()
        methods = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction) if name[0] != "_"]
        if "reset" not in methods:
            raise InputError(f"{type(instance).__name__} has no method reset, which TRL's environments need.")
        tools = [
            *self.more_tools,
            *(getattr(instance, name) for name in methods if name not in ("reset", "get_reward")),
        ]
        # TRL limits neither a tool's time nor its result. The run's limits still hold.
        return (instance, ToolEnv(tools, math.inf, sys.maxsize) if tools else None), idle


class TRLEpisode:
    """``environment`` is the instance, for reward functions."""

    def __init__(self, take: Callable[[Task, dict[str, Any]], tuple[_Instance, list[_Instance]]]) -> None:
        self._take = take

    def reset(self, task: Task) -> list[Message]:
        columns = as_pil({**task.row, **({} if task.prompt is None else {"prompt": task.prompt})})
        (self.environment, self._tool_env), self._idle = self._take(task, columns)
        self.tools = self._tool_env.tools if self._tool_env else None
        *earlier, last = as_messages(task.prompt or "")
        if (observation := self.environment.reset(**columns)) is not None:
            pieces = last["content"], observation
            if all(isinstance(piece, str) for piece in pieces):
                last["content"] += observation
            elif isinstance(observation, str | list):
                last["content"] = [
                    x for p in pieces for x in ([{"type": "text", "text": p}] if isinstance(p, str) else p)
                ]
            else:
                name = type(self.environment).__name__
                raise InputError(f"{name}.reset must return text, a list of parts or None, not {observation!r:.80}.")
        return [*earlier, last]

    async def step(self, message: Message) -> Step:
        return await self._tool_env.step(message) if self._tool_env else Step(done=True)

    def on_episode_end(self, stop_reason: str) -> Any:
        return self.environment.get_reward() if hasattr(self.environment, "get_reward") else None

    def release(self) -> None:
        """The rewards have read the instance, and another episode may have it."""
        self._idle.append((self.environment, self._tool_env))
