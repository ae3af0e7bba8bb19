"""One episode, as a job that the player drives."""

from __future__ import annotations

import copy
import math
import time
import traceback
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, SupportsFloat

import numpy as np

from rlkit import background
from rlkit.chat import Renderer
from rlkit.collectors.length_check import surely_exceeds
from rlkit.collectors.rollout import Rollout
from rlkit.collectors.transcript import Transcript
from rlkit.engines import Request
from rlkit.envs import Env, Step, Task
from rlkit.errors import InputError, missing_await


class Call(NamedTuple):
    """Work in the background.

    Attributes:
        future: Its result.
        deadline: When it counts as hung, on the monotonic clock.
        patience: Seconds for which sampling waits for it, so that episodes which are ready together start together.
    """

    future: Future[Any]
    deadline: float = math.inf
    patience: float = 0.0


Job = Generator[Request | Call, Any, None]
"""Yields what it waits for, and gets its result back."""


class Episode:
    """After ``play``: the ``transcript`` (``None`` if it never started), ``stop_reason`` and the env's ``rewards``."""

    def __init__(self, task: Task, sample: int, chat: Renderer, rollout: Rollout, context_length: int | None) -> None:
        self.task, self.sample, self.chat, self.rollout = task, sample, chat, rollout
        self.context_length = context_length or math.inf
        self.transcript: Transcript | None = None
        self.stop_reason = self.failure = self.too_long = ""
        self.done = self.turn_limited = False
        self.rewards: list[float] = []
        self.metrics: dict[str, float] = {}
        self._worker = background.Worker()
        self._deadline = time.monotonic() + (rollout.episode_timeout or math.inf)

    def play(self) -> Job:
        if self.task.env is None:
            yield from self._turns(self.task.prompt, None)
            return
        env = None
        try:
            env = yield from self._call(self.task.env, patience=0.25)
            if not (hasattr(env, "reset") and hasattr(env, "step")):
                raise InputError(
                    f"An env needs the methods reset and step, which {type(env).__name__} lacks. "
                    "For --env, a function that makes tasks must take the argument split."
                )
            yield from self._turns((yield from self._call(env.reset, self.task.copy(), patience=0.25)), env)
            if self.transcript and self.transcript.turns and hasattr(env, "on_episode_end"):
                reward = yield from self._call(env.on_episode_end, self.stop_reason, patience=0.005)
                self._add_reward(reward, f"{type(env).__name__}.on_episode_end")
        except background.Overdue:
            self.stop_reason = "timeout"
            self.failure = "The env did not answer in time. See --env_timeout and --episode_timeout."
        except InputError:
            raise
        except Exception as error:
            self.stop_reason, self.failure = "error", traceback.format_exc() + missing_await(error)
        finally:
            if close := getattr(env, "close", None):
                self._worker.submit(close, timeout=self.rollout.env_timeout)
            self._worker.close()

    def _turns(self, prompt: Any, env: Env | None) -> Job:
        rollout = self.rollout
        if not prompt or not isinstance(prompt, str | list):
            raise InputError(f"{self.task.origin}: the prompt must be text or a list of messages, not {prompt!r:.80}.")
        limit = min(rollout.max_prompt_length or math.inf, self.context_length - 1)
        if surely_exceeds(prompt, limit, self.chat.tokenizer):
            self.too_long = f"{self.task.origin} has more tokens than the limit of {limit}"
            return
        transcript = Transcript(self.chat, prompt, self.task.system_prompt, self._tools(env))
        if len(transcript.ids) > limit:
            self.too_long = f"{self.task.origin} has {len(transcript.ids)} tokens, and the limit is {limit}"
            return
        self.transcript, left = transcript, rollout.max_completion_length
        for turn in range(rollout.max_turns):
            room = int(min(left, rollout.max_turn_length or left, self.context_length - len(transcript.ids)))
            self.turn_limited = room == rollout.max_turn_length
            if room < 1:
                self.stop_reason = "length"
                return
            generation = yield Request(transcript.ids.copy(), room, self._seed(turn), rollout.sampling, env is not None)
            left -= len(generation.ids)
            message = transcript.add_turn(generation)
            self.stop_reason = generation.stop_reason
            if env is None:
                return
            step = yield from self._call(env.step, copy.deepcopy(message), patience=0.005)
            if not isinstance(step, Step):
                raise InputError(f"{type(env).__name__}.step must return an rlkit.Step, not {step!r:.80}.")
            self._add_reward(step.reward, f"{type(env).__name__}.step")
            for name, value in step.metrics.items():
                self.metrics[name] = self.metrics.get(name, 0.0) + value
            if step.done:  # A cut turn keeps its stop reason: an env also ends on half an answer or half a tool call.
                self.done = True
                return
            if isinstance(step.messages, Mapping):
                raise InputError(f"{type(env).__name__}.step returned a bare message. Put it in a list.")
            if not step.messages:
                raise InputError(f"{type(env).__name__}.step returned no messages, and did not say done=True.")
            if surely_exceeds(step.messages, self.context_length, self.chat.tokenizer):
                self.stop_reason, self.turn_limited = "length", False
                return
            transcript.add_messages(step.messages)
        self.stop_reason = "max_turns"

    def _tools(self, env: Env | None) -> Any:
        """The env's, or else those of the task's row."""
        own, named = getattr(env, "tools", None), self.task.tools
        if own and named:
            has, needs = ({tool.get("function", tool)["name"] for tool in tools} for tools in (own, named))
            if lacking := sorted(needs - has):
                raise InputError(
                    f"{self.task.origin} has the tool {lacking[0]}, which the env lacks. Add or remove it."
                )
        return own or named

    def _add_reward(self, reward: Any, source: str) -> None:
        if reward is not None and not (isinstance(reward, SupportsFloat) and not math.isinf(reward)):
            raise InputError(f"The reward from {source} must be a finite number or None, not {reward!r:.80}.")
        if self.transcript and reward is not None and not math.isnan(reward):
            self.rewards.append(float(reward))
            self.transcript.add_reward(self.rewards[-1])

    def _call(self, function: Callable[..., Any], *args: Any, patience: float) -> Generator[Call, Any, Any]:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise background.Overdue
        call = self._worker.submit(function, *args, timeout=min(left, self.rollout.env_timeout))
        return call.result() if call.done() else (yield Call(call, self._deadline, patience))

    def _seed(self, turn: int) -> int:
        stream = np.random.SeedSequence(self.rollout.seed, spawn_key=(self.task.id, self.sample, turn))
        return int(stream.generate_state(1, np.uint64)[0]) >> 1
