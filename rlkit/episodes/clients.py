"""What talks to a session: a task's single turn, its env, or its agent."""

from __future__ import annotations

import contextlib
import math
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, SupportsFloat

from rlkit import background
from rlkit.chat import Tools, as_messages
from rlkit.envs import Env, Step
from rlkit.envs.adapters.trl import TRLEpisode
from rlkit.episodes.agents.episode import AgentEpisode, Runner
from rlkit.episodes.agents.host import AgentHost
from rlkit.episodes.awaitables import result_of
from rlkit.episodes.session import LimitReached, Session
from rlkit.errors import InputError, missing_await


async def run_episode(session: Session, host: AgentHost, runner: Runner) -> None:
    """Run the task of the session's trace to its end. An env's own rewards add up under the name ``env``."""
    trace = session.trace
    if trace.task.agent is not None:
        await AgentEpisode(session, host, runner).run()
    elif trace.task.env is None:
        with contextlib.suppress(LimitReached):
            await session.chat(trace.task.prompt, trace.task.tools)  # type: ignore[arg-type]
    else:
        await _EnvClient(session).run(trace.task.env)
    if session.settings.max_turn_length:
        trace.metrics["completions/turn_clipped_ratio"] = float(session.turn_limited and trace.stop_reason == "length")


class _EnvClient:
    """Passes messages between one env and the policy."""

    def __init__(self, session: Session) -> None:
        self.session, self.trace, self.settings = session, session.trace, session.settings
        self._worker = background.Worker()
        self._deadline = time.monotonic() + (self.settings.episode_timeout or math.inf)

    async def run(self, make_env: Callable[[], Any]) -> None:
        trace, env = self.trace, None
        try:
            env = await self._call(make_env, patience=0.25)
            if not (hasattr(env, "reset") and hasattr(env, "step")):
                raise InputError(
                    f"An env needs the methods reset and step, which {type(env).__name__} lacks. "
                    "For --env, a function that makes tasks must take the argument split. "
                    "A class for TRL goes in --environment_factory, or in rlkit.envs.TRLEnv."
                )
            prompt = await self._call(env.reset, trace.task.copy(), patience=0.25)
            trace.env = env if isinstance(env, TRLEpisode) else None
            try:
                await self._turns(env, prompt)
            except LimitReached:
                # Left unscored, the episodes that never reach the env's verdict would drop out of the baseline.
                if trace.task.rubric is None:
                    trace.rewards.setdefault("env", 0.0)
            if trace.calls and hasattr(env, "on_episode_end"):
                reward = await self._call(env.on_episode_end, trace.stop_reason, patience=0.005)
                self._add_reward(reward, f"{type(env).__name__}.on_episode_end")
        except background.Overdue:
            trace.fail("timeout", "The env did not answer in time. See --env_timeout and --episode_timeout.")
        except InputError:
            raise
        except Exception as error:
            trace.fail("error", traceback.format_exc() + missing_await(error))
        finally:
            if close := getattr(env, "close", None):
                self._worker.submit(close, timeout=self.settings.env_timeout)
            self._worker.close()

    async def _turns(self, env: Env, messages: Any) -> None:
        trace, tools, source = self.trace, self._tools(env), f"{type(env).__name__}.step"
        while True:
            step = await self._call(env.step, await self.session.chat(messages, tools), patience=0.005)
            if not isinstance(step, Step):
                raise InputError(f"{source} must return an rlkit.Step, not {step!r:.80}.")
            self._add_reward(step.reward, source)
            for name, value in step.metrics.items():
                trace.metrics[name] = trace.metrics.get(name, 0.0) + value
            if step.done:  # A cut turn keeps its stop reason: an env also ends on half an answer or half a tool call.
                return
            if isinstance(step.messages, Mapping):
                raise InputError(f"{source} returned a bare message. Put it in a list.")
            if not step.messages:
                raise InputError(f"{source} returned no messages, and did not say done=True.")
            messages = trace.calls[-1].history + as_messages(step.messages)

    def _tools(self, env: Env) -> Tools | None:
        """The env's, or else those of the task's row."""
        task = self.trace.task
        if (own := getattr(env, "tools", None)) and task.tools:
            has, needs = ({tool.get("function", tool)["name"] for tool in tools} for tools in (own, task.tools))
            if lacking := sorted(needs - has):
                raise InputError(f"{task.origin} has the tool {lacking[0]}, which the env lacks. Add or remove it.")
        return own or task.tools

    def _add_reward(self, reward: Any, source: str) -> None:
        if reward is not None and not (isinstance(reward, SupportsFloat) and not math.isinf(reward)):
            raise InputError(f"The reward from {source} must be a finite number or None, not {reward!r:.80}.")
        if reward is not None and not math.isnan(reward):
            self.trace.rewards["env"] = self.trace.rewards.get("env", 0.0) + float(reward)
            self.trace.calls[-1].reward += float(reward)

    def _call(self, function: Callable[..., Any], *args: Any, patience: float) -> Awaitable[Any]:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise background.Overdue
        call = self._worker.submit(function, *args, timeout=min(left, self.settings.env_timeout))
        return result_of(call, self._deadline, patience)
