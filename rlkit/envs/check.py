"""Plays an env without a model, and tells its author what is wrong with it."""

from __future__ import annotations

import contextlib
import copy
import json
import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, SupportsFloat

from rlkit import background
from rlkit.chat.messages import with_pictures
from rlkit.envs.env import Env, Step
from rlkit.errors import InputError, missing_await
from rlkit.tasks.messages import Message, prompt_fault
from rlkit.tasks.task import Task, TaskSource

_ROLES = ("system", "user", "assistant", "tool")


class _Fault(Exception):
    """Something wrong with the env, after which its episode cannot go on."""


def check_env(
    source: TaskSource | Callable[[], Env],
    replies: Sequence[str | Message] = ("I am not sure.", "", "1"),
    *,
    max_turns: int = 16,
    timeout: float = 10.0,
) -> list[str]:
    """Test an env without a model. Returns the problems found, each with its fix; an empty list means none.

    Args:
        source: Tasks, whose position is kept, or what makes the env, such as its class.
        replies: What stands in for the model. Each opens one episode, and they repeat in order.
        max_turns: Turns to play in an episode. At least one episode must end within them.
        timeout: Seconds for one call.
    """
    import cloudpickle

    if not replies or max_turns < 1:
        raise InputError("check_env needs at least one reply and one turn to play.")
    if hasattr(source, "draw"):
        tasks: Any = source
        position = copy.deepcopy(tasks.state_dict())
        task = tasks.draw()
        tasks.load_state_dict(position)
    else:
        task = Task(0, "Hello.", env=source)
    if task.env is None:
        return ["These tasks have no env. Pass env=YourEnv to Tasks."]
    if not callable(task.env):
        return [f"Each episode needs a fresh env. Pass the class {type(task.env).__name__}, not an instance."]

    faults = []
    try:
        cloudpickle.dumps(task.env)
    except Exception as error:
        faults.append(f"The env's factory cannot go to another process ({error}). Open such things in reset().")
    if task.rubric is not None:
        try:
            task.rubric.check(list(task.row))
        except InputError as error:
            faults.append(str(error))
    script = [{"role": "assistant", "content": reply} if isinstance(reply, str) else reply for reply in replies]
    endless = 0
    for first in range(len(script)):
        turns = [script[(first + turn) % len(script)] for turn in range(max_turns)]
        try:
            last = _compare_episodes(task, turns, timeout, needs_reward=hasattr(source, "draw") and task.rubric is None)
            endless += not last.done
        except _Fault as fault:
            faults.append(str(fault))
    if endless == len(script):
        faults.append(
            f"No episode ended in {max_turns} turns. Return Step(done=True) at the end, or give check_env replies "
            "that get there, or a higher max_turns."
        )
    return list(dict.fromkeys(faults))


def _compare_episodes(task: Task, turns: list[Message], timeout: float, needs_reward: bool) -> Step:
    """Returns the episode's last step."""
    alone = list(_play(task, turns, timeout))
    if needs_reward and alone[-1].done and all(step.reward is None for step in alone[1:]):
        raise _Fault("An episode ended with no reward. Return Step(reward=...), or give the Tasks reward functions.")
    if list(_play(task, turns, timeout)) != alone:
        raise _Fault(
            "The same task and replies gave different episodes, so a group would not play one problem. "
            "Take all randomness from task.seed, and keep no state between episodes."
        )
    pair = [_play(task, turns, timeout) for _ in range(2)]
    together = [[next(episode, None) for episode in pair] for _ in range(len(alone) + 1)]
    if together != [[event, event] for event in [*alone, None]]:
        raise _Fault(
            "Two episodes at once disturb each other. Keep state on the instance, make a new one for each "
            "episode, and use random.Random(task.seed) rather than the random module."
        )
    return alone[-1]


def _play(task: Task, turns: list[Message], timeout: float) -> Iterator[Any]:
    """Yields the prompt, then each step, checked and copied."""
    worker = background.Worker()

    def call(name: str, function: Any, *args: Any) -> Any:
        future = worker.submit(function, *args, timeout=timeout)
        background.wait([future])
        if isinstance(error := future.exception(), background.Overdue):
            raise _Fault(f"{name} took more than {timeout:g} s. Make it return, or raise the timeout.")
        if error is not None:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            own = frame.filename.startswith(background.__path__[0])
            place = "" if own else f" ({frame.filename}, line {frame.lineno})"
            raise _Fault(f"{name} raised {type(error).__name__}: {error}{place}{missing_await(error)}")
        return future.result()

    env = None
    try:
        env = call("Making the env with no arguments", task.env)
        for method in ("reset", "step"):
            if not callable(getattr(env, method, None)):
                raise _Fault(f"{type(env).__name__} has no {method} method. An env has reset(task) and step(message).")
        prompt = call("reset(task)", env.reset, task.copy())
        if fault := _message_fault(prompt):
            raise _Fault(f"reset() must return text or a list of messages with role and content. Its prompt {fault}.")
        _check_tools(getattr(env, "tools", None))
        yield _comparable(prompt)
        for turn in turns:
            message = copy.deepcopy(turn)
            step = call(f"step() on the reply {turn.get('content')!r:.40}", env.step, message)
            if message != turn:
                raise _Fault("step() changed the model's message, which is part of the record. Work on a copy.")
            _check_step(step)
            yield replace(copy.deepcopy(step), messages=_comparable(step.messages or ()))
            if step.done:
                break
        if hasattr(env, "on_episode_end"):
            reward = call("on_episode_end(stop_reason)", env.on_episode_end, "stop" if step.done else "max_turns")
            if reward is not None and not _is_finite(reward):
                raise _Fault(f"on_episode_end() must return a finite number or None, not {reward!r:.100}.")
            yield Step(reward=reward, done=step.done or reward is not None)
    finally:
        with contextlib.closing(worker):
            if hasattr(env, "close"):
                call("close()", env.close)  # type: ignore[union-attr]


def _comparable(messages: Any) -> Any:
    try:
        return copy.deepcopy(with_pictures(messages))
    except InputError as error:
        raise _Fault(f"In a message of the env, {error}") from None


def _check_step(step: Any) -> None:
    if not isinstance(step, Step):
        raise _Fault(f"step() must return a Step, not a {type(step).__name__}. Wrap a Gymnasium-style env in GymEnv.")
    messages = list(step.messages) if isinstance(step.messages, tuple) else step.messages
    if messages and (fault := _message_fault(messages)):
        raise _Fault(f"Step.messages must be text or a list of messages with role and content. It {fault}.")
    if not step.done and not step.messages:
        raise _Fault("A step that is not done gives the model nothing to read. Add a message, or set done=True.")
    if step.reward is not None and not _is_finite(step.reward):
        raise _Fault(f"Step.reward must be a finite number or None, not {step.reward!r:.100}.")
    if not isinstance(step.metrics, Mapping) or not all(map(_is_finite, step.metrics.values())):
        raise _Fault(f"Step.metrics must map names to finite numbers: {step.metrics!r:.100}.")


def _check_tools(tools: Any) -> None:
    try:
        for tool in json.loads(json.dumps(tools or [])):
            if not isinstance(tool["function"]["name"], str):
                raise TypeError
    except (KeyError, TypeError, ValueError):
        raise _Fault("tools must be a list of JSON schemas. Make each with Tool.from_function(f).schema.") from None


def _message_fault(messages: Any) -> str | None:
    if (fault := prompt_fault(messages)) or isinstance(messages, str):
        return fault
    roles = (message["role"] for message in messages if message["role"] not in _ROLES)
    return next((f'has the role "{role}", which is not one of {", ".join(_ROLES)}' for role in roles), None)


def _is_finite(value: Any) -> bool:
    return isinstance(value, SupportsFloat) and getattr(value, "ndim", 0) == 0 and math.isfinite(value)
