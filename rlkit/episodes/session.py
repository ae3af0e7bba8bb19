"""The one way in which an episode talks to the policy."""

from __future__ import annotations

import bisect
import copy
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from rlkit.chat import Context, Message, Renderer, Tools, as_messages, split_reasoning
from rlkit.chat.messages import standard
from rlkit.engines import Generation, Request
from rlkit.episodes import awaitables
from rlkit.episodes.length_check import surely_exceeds
from rlkit.episodes.settings import RolloutSettings
from rlkit.episodes.trace import Call, Trace
from rlkit.errors import InputError
from rlkit.tasks import Prompt


class LimitReached(Exception):
    """A call was not made. The trace's ``stop_reason``, or its ``too_long``, says which limit it met."""


class Session:
    """Turns an episode's conversations into calls, and records them in its trace.

    A conversation that goes on from a recorded call keeps that call's tokens, and only the new messages are tokenised.
    It is recognised also without the call's reasoning, and with its arguments serialised anew. Any other conversation
    is rendered afresh, and becomes a new row.

    Args:
        trace: Gets the calls.
        renderer: The model's chat format.
        settings: The limits, and how to sample.
        context_length: The model's.
        continues: Whether later calls are likely to extend earlier ones, so that an engine should keep their cache.
        generate: Answers a request. By default, that is left to the ``EpisodeRunner`` that drives the coroutine.

    Attributes:
        turn_limited: Whether ``max_turn_length`` was the tightest limit on the latest call.
    """

    def __init__(
        self,
        trace: Trace,
        renderer: Renderer,
        settings: RolloutSettings = RolloutSettings(),  # noqa: B008
        context_length: int | None = None,
        continues: bool = True,
        generate: Callable[[Request], Awaitable[Generation]] = awaitables.generate,
    ) -> None:
        self.trace, self.renderer, self.settings = trace, renderer, settings
        self.context_length, self.continues, self._generate = context_length or math.inf, continues, generate
        self.turn_limited = False
        self._recorded: list[tuple[Call, Context]] = []  # The longest conversation is last.
        self._turns_started, self._tokens_left = 0, settings.max_completion_length

    async def chat(self, messages: Prompt, tools: Tools | None = None, role: str = "") -> Message:
        """Sample the assistant's next message. Raises ``LimitReached`` if the episode has no room for one.

        Args:
            messages: The whole conversation, or a prompt as text.
            tools: JSON schemas. With them, the reply may have ``tool_calls``.
            role: Names the caller, in an episode of several parties.
        """
        settings, turn = self.settings, self._turns_started
        history, context = self._render(messages, tools)
        if turn >= settings.max_turns:
            self._stop("max_turns")
        left = self._tokens_left
        room = int(min(left, settings.max_turn_length or left, self.context_length - len(context.ids)))
        if room < 1:
            self._stop("length")
        self._turns_started, self.turn_limited = turn + 1, room == settings.max_turn_length
        read = context.input
        request = Request(list(read.ids), room, self._seed(turn), settings.sampling, self.continues, read.media)
        generation = await self._generate(request)
        self._tokens_left -= len(generation.ids)
        self.trace.stop_reason = generation.stop_reason
        reply = shown = self.renderer.parse(context, generation.ids)
        if has_calls := "tool_calls" in reply:
            shown = self.renderer.parse(replace(context, tools=None), generation.ids)
        self._record(Call(read, generation, role, history, reply, shown["content"]), context)
        return copy.deepcopy(reply) if has_calls else reply.copy()

    def add_stored(self, messages: Prompt, reply: Message, tools: Tools | None = None, trained: bool = True) -> Call:
        """Record a given reply as the tokens that the model would have had to sample."""
        history, context = self._render(messages, tools)
        generation = Generation(self.renderer.write(context, reply))
        self._record(call := Call(context.input, generation, "", history, standard(reply), trained=trained), context)
        return call

    def _record(self, call: Call, context: Context) -> None:
        self.trace.calls.append(call)
        self.trace.turns.append(call.reply)
        bisect.insort(self._recorded, (call, context), key=lambda pair: len(pair[0].messages))

    def _render(self, prompt: Prompt, tools: Tools | None) -> tuple[list[Message], Context]:
        """The conversation in the standard form, and the context in which the model answers it."""
        task = self.trace.task
        if not prompt or not isinstance(prompt, str | list):
            raise InputError(f"{task.origin}: the prompt must be text or a list of messages, not {prompt!r:.80}.")
        if not (self._recorded or self._turns_started):
            return self._start(prompt, tools)
        messages = as_messages(prompt, task.system_prompt)
        for call, context in reversed(self._recorded):
            history = call.history
            same_tools = list(tools or ()) == list(context.tools or ())
            if len(messages) > len(history) and same_tools and all(map(_same, messages, history)):
                return self._extend(call, context, messages[len(history) :])
        self._require_room(messages)
        context = self.renderer.render(prompt, tools, task.system_prompt)
        self.trace.turns += context.messages
        return context.messages, context

    def _start(self, prompt: Prompt, tools: Tools | None) -> tuple[list[Message], Context]:
        trace, limit = self.trace, min(self.settings.max_prompt_length or math.inf, self.context_length - 1)
        if surely_exceeds(prompt, limit, self.renderer.tokenizer):
            trace.too_long = f"{trace.task.origin} has more tokens than the limit of {limit}"
            raise LimitReached(trace.too_long)
        context = self.renderer.render(prompt, tools, trace.task.system_prompt)
        if len(context.ids) > limit:
            trace.too_long = f"{trace.task.origin} has {len(context.ids)} tokens, and the limit is {limit}"
            raise LimitReached(trace.too_long)
        trace.prompt = prompt
        return context.messages, context

    def _extend(self, call: Call, context: Context, new: Sequence[Message]) -> tuple[list[Message], Context]:
        self._require_room(new)
        ids = call.generation.ids
        if (written := self.renderer.sampled_text(context, ids)) != call.reply["content"]:
            call.reply["sampled_text"] = written
        context = self.renderer.extend(context, ids, call.reply, new)
        self.trace.turns += context.messages[-len(new) :]
        return [*call.history, *map(standard, new)], context

    def _require_room(self, messages: Sequence[Message]) -> None:
        if surely_exceeds(messages, self.context_length, self.renderer.tokenizer):
            self._stop("length")

    def _stop(self, reason: str) -> NoReturn:
        self.trace.stop_reason, self.turn_limited = reason, False
        raise LimitReached(reason)

    def _seed(self, turn: int) -> int:
        sample = self.trace.episode % self.settings.num_generations
        stream = np.random.SeedSequence(self.settings.seed, spawn_key=(self.trace.task.id, sample, turn))
        return int(stream.generate_state(1, np.uint64)[0]) >> 1


def _same(given: Message, recorded: Message) -> bool:
    """Whether a client's message is the recorded one. It may have dropped a reply's reasoning and its calls' ids."""
    if given == recorded or (given := standard(given)) == recorded:
        return True
    if not given["role"] == recorded["role"] == "assistant":
        return False
    (thought, *said), (recorded_thought, *recorded_said) = _parts(given), _parts(recorded)
    return said == recorded_said and thought in ("", recorded_thought)


def _parts(reply: Message) -> tuple[str, str, list[Any]]:
    thought, answer = split_reasoning(reply)
    return (thought or "").strip(), answer.strip(), [call["function"] for call in reply.get("tool_calls", ())]
