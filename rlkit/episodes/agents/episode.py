"""Runs one agent, and answers its requests on the runner's thread."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import time
import traceback
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from rlkit import background
from rlkit.chat import Tools, as_messages
from rlkit.chat.messages import with_data_urls
from rlkit.episodes.agents.handle import Ask, Completion, Endpoint, EpisodeEnded, Exchange, Reply
from rlkit.episodes.agents.host import AgentHost
from rlkit.episodes.agents.processes import Processes
from rlkit.episodes.agents.roles import read_rewards
from rlkit.episodes.awaitables import result_of
from rlkit.episodes.session import ContextFull, LimitReached, Session
from rlkit.episodes.trace import Call
from rlkit.errors import InputError, missing_await
from rlkit.tasks import Prompt

_TO_START, _TO_ANSWER = 0.05, 0.01
"""Seconds of work that an SDK may need to make its client, and to turn a reply into the next request."""
_SPARE_REQUESTS = 16
"""An agent is stopped when ``max_turns`` and this many more of its requests have been refusals or repeats."""


class Runner(Protocol):
    """What drives the coroutines."""

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> None: ...

    def drop(self, coroutine: Coroutine[Any, Any, None]) -> None: ...


class _Stopped(Exception):
    """The agent went on asking in vain."""


@dataclass(eq=False)
class _Answer:
    """The samples for one request, and every exchange that has asked for them."""

    ask: Ask
    exchanges: list[Exchange]
    sampling: list[Coroutine[Any, Any, None]] = field(default_factory=list)
    calls: dict[int, Call | None] = field(default_factory=dict)
    completion: Completion | None = None

    @property
    def is_lost(self) -> bool:
        return all(exchange.is_lost for exchange in self.exchanges)


class AgentEpisode:
    """``endpoint``, ``submit`` and ``count_tokens`` are for any thread. The rest runs on the runner's."""

    def __init__(self, session: Session, host: AgentHost, runner: Runner) -> None:
        self.session, self.trace, self.host, self._runner = session, session.trace, host, runner
        self.processes = Processes()
        self._endpoints: dict[tuple[str, bool], Endpoint] = {}
        self._answers: list[_Answer] = []
        self._unanswered: set[Future[Any]] = set()
        self._limit: LimitReached | None = None
        self._spare = session.settings.max_turns + _SPARE_REQUESTS
        self._ended = False

    async def run(self) -> None:
        """Run the agent to its end, and put its rewards in the trace."""
        trace, settings, task = self.trace, self.session.settings, self.trace.task.copy()
        if task.prompt is not None:
            task = replace(task, prompt=with_data_urls(as_messages(task.prompt, task.system_prompt)))
        assert task.agent is not None
        solve = functools.partial(task.agent, task, self.endpoint("", True))
        self._call = background.Supervised(solve, settings.env_timeout)
        self._call.add_done_callback(lambda _: self.host.post(trace.episode, bool))  # type: ignore[arg-type]
        self.host.expect(trace.episode, _TO_START)
        self._call.begin()
        try:
            result = await result_of(self._call, time.monotonic() + (settings.episode_timeout or math.inf))
        except background.Overdue:
            trace.fail("timeout", "The agent did not call or end in time. See --env_timeout and --episode_timeout.")
        except Exception as error:
            if self._limit is None:
                trace.fail("error", traceback.format_exc() + missing_await(error))
            # Left unscored, the episodes that run into a limit would drop out of the baseline.
            result, trace.forfeited = None, True
        finally:
            self._end()
        if not trace.failure:
            self._conclude(result)

    def endpoint(self, role: str, trained: bool) -> Endpoint:
        endpoint = self._endpoints.setdefault((role, trained), Endpoint(self, role, trained))
        self.host.roles.add(role)
        self.host.keys[endpoint.api_key] = endpoint
        if self._ended:
            self.host.keys.pop(endpoint.api_key, None)
        return endpoint

    def submit(self, ask: Ask, retry: bool) -> Exchange:
        exchange = Exchange()
        self._post(exchange, lambda: self._answer(ask, retry, exchange))
        return exchange

    def count_tokens(self, messages: Prompt, tools: Tools | None) -> Future[int]:
        count: Future[int] = Future()
        self._post(count, lambda: self._count(messages, tools, count))
        return count

    def _post(self, future: Future[Any], job: Callable[[], None]) -> None:
        """The agent's clock stands until the future is settled."""
        self._call.hold(1)
        self._unanswered.add(future)
        if self._ended:
            self._settle(future, EpisodeEnded("The episode has ended."))
        else:
            self.host.post(self.trace.episode, lambda: None if self._ended else job())

    def _settle(self, future: Future[Any], outcome: Any) -> None:
        with contextlib.suppress(KeyError, InvalidStateError):
            self._unanswered.remove(future)
            self._call.hold(-1)
            (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)

    def _count(self, messages: Prompt, tools: Tools | None, count: Future[int]) -> None:
        try:
            self._settle(count, self.session.count_tokens(messages, tools))
        except Exception as error:
            self._settle(count, _as_refusal(error))

    def _answer(self, ask: Ask, retry: bool, exchange: Exchange) -> None:
        """An equal request is a retry if it says so, or if the earlier reply was lost. Otherwise it samples anew."""
        equal = [answer for answer in self._answers if (retry or answer.is_lost) and answer.ask == ask]
        if equal:
            answer = max(reversed(equal), key=lambda answer: answer.is_lost)
            answer.exchanges.append(exchange)
            self._spend()
            if answer.completion is not None:
                self._settle(exchange, copy.deepcopy(answer.completion))
            return
        self._answers.append(answer := _Answer(ask, [exchange]))
        for index in range(ask.n):
            if answer not in self._answers:
                return
            answer.sampling.append(coroutine := self._sample(answer, index))
            self._runner.spawn(coroutine)

    async def _sample(self, answer: _Answer, index: int) -> None:
        ask = answer.ask
        try:
            call = await self.session.sample(
                ask.messages, ask.tools, ask.role, ask.trained, ask.max_tokens, ask.stop, ask.force
            )
        except Exception as error:
            if not (isinstance(error, LimitReached) and any(answer.calls.values())):
                return self._refuse(answer, _as_refusal(error))
            call = None  # Its siblings have used up the episode's tokens.
        answer.calls[index] = call
        if len(answer.calls) == ask.n:
            if isinstance(self._limit, ContextFull):  # The agent has made room.
                self._limit = None
            prompt_tokens = len(next(filter(None, answer.calls.values())).input.ids)
            answer.completion = Completion([_reply(answer.calls[i]) for i in range(ask.n)], prompt_tokens)
            self._call.rewind()
            self.host.expect(self.trace.episode, _TO_ANSWER)
            for exchange in answer.exchanges:
                self._settle(exchange, copy.deepcopy(answer.completion))

    def _refuse(self, answer: _Answer, error: Exception) -> None:
        self._answers.remove(answer)
        self._discard(answer)
        if isinstance(error, LimitReached):
            self._limit = error
        self._spend()
        for exchange in answer.exchanges:
            self._settle(exchange, error)

    def _spend(self) -> None:
        self._spare -= 1
        if self._spare <= 0:
            self._call.stop_with(_Stopped("The agent kept sending requests that were refused, or repeats of one."))

    def _discard(self, answer: _Answer) -> None:
        for coroutine in answer.sampling:
            self._runner.drop(coroutine)
        for call in filter(None, answer.calls.values()):
            call.trained, call.lost = False, True

    def _end(self) -> None:
        self._ended = True
        self._call.cancel()
        self.processes.close()
        for endpoint in list(self._endpoints.values()):
            self.host.keys.pop(endpoint.api_key, None)
        for answer in self._answers:
            if answer.completion is None or answer.is_lost:
                self._discard(answer)
        for future in list(self._unanswered):
            self._settle(future, EpisodeEnded("The episode has ended."))

    def _conclude(self, result: Any) -> None:
        trace = self.trace
        if self._limit is not None:
            trace.stop_reason = self._limit.reason
        if any(call.trained for call in trace.calls):
            try:
                players = {role for role, trained in list(self._endpoints) if trained}
                trace.role_rewards = read_rewards(result, players, self.host.roles, trace)
            except InputError as error:
                trace.fail("error", str(error))
        elif not trace.too_long:
            trace.fail("error", "The agent made no call that is trained. Does its client use endpoint.base_url?")


def _reply(call: Call | None) -> Reply:
    if call is None:
        return Reply({"role": "assistant", "content": ""}, "length", None, 0)
    message = {key: value for key, value in call.reply.items() if key != "sampled_text"}
    reason = "tool_calls" if "tool_calls" in message else call.generation.stop_reason
    return Reply(message, reason, call.stop, len(call.generation.ids))


def _as_refusal(error: Exception) -> Exception:
    """Whatever a request makes the renderer raise is that request's fault, and must not end the run."""
    if isinstance(error, LimitReached | InputError):
        return error
    return InputError(f"The messages or tools are malformed ({type(error).__name__}: {error!s:.200}).")
