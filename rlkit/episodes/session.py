"""The one way in which an episode talks to the policy."""

from __future__ import annotations

import bisect
import copy
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import xxhash

from rlkit.chat import Context, Message, Renderer, Tools, as_messages, split_reasoning
from rlkit.chat.forcing import call_opening
from rlkit.chat.messages import standard, with_pictures
from rlkit.engines import Generation, Request
from rlkit.episodes import awaitables
from rlkit.episodes.length_check import surely_exceeds
from rlkit.episodes.settings import RolloutSettings
from rlkit.episodes.trace import Call, Trace, share_experts
from rlkit.errors import InputError
from rlkit.model_input import ModelInput
from rlkit.tasks import Prompt


class LimitReached(Exception):
    """A call to the model was refused, because the episode has reached a limit on turns or tokens.

    Attributes:
        reason: The stop reason of an episode that ends here: ``"max_turns"`` or ``"length"``.
    """

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class ContextFull(LimitReached):
    """The conversation, of at least ``tokens``, leaves no room for a reply. A shorter one may follow."""

    def __init__(self, tokens: float, limit: float) -> None:
        self.tokens, self.limit = int(tokens), int(limit)
        super().__init__(
            "length", f"The conversation has at least {self.tokens} tokens, and the limit is {self.limit}."
        )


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
        continues: Whether later calls are likely to extend earlier ones, so that an engine should keep their KV cache.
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
        self._for_agent, self._asked = trace.task.agent is not None, Counter[int]()

    async def chat(self, messages: Prompt, tools: Tools | None = None, role: str = "") -> Message:
        """Sample the assistant's next message. Raises ``LimitReached`` if the episode has no room for one.

        Args:
            messages: The whole conversation, or a prompt as text.
            tools: JSON schemas. With them, the reply may have ``tool_calls``.
            role: Names the caller, in an episode of several parties.
        """
        reply = (await self.sample(messages, tools, role)).reply
        return copy.deepcopy(reply) if "tool_calls" in reply else reply.copy()

    async def sample(
        self,
        messages: Prompt,
        tools: Tools | None = None,
        role: str = "",
        trained: bool = True,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        force: Sequence[str] = (),
    ) -> Call:
        """``chat``, with the whole call as its result. Several may be awaited at once.

        Args:
            messages: As for ``chat``.
            tools: As for ``chat``.
            role: As for ``chat``.
            trained: Whether the reply carries loss.
            max_tokens: The caller's own limit. An episode that it ends does not count as cut off.
            stop: The caller's own stop strings.
            force: Names of tools, one of which the reply must call.
        """
        settings, turn, trace = self.settings, self._turns_started, self.trace
        history, context = self._render(messages, tools)
        opening = call_opening(self.renderer, context, force) if force else []
        read = context.input.extended(opening) if opening else context.input
        if turn >= settings.max_turns:
            self._stop(LimitReached("max_turns", f"The episode has made its {turn} calls. See --max_turns."))
        if len(read.ids) >= self.context_length:
            self._stop(ContextFull(len(read.ids), self.context_length))
        left = self._require_tokens()
        room = int(min(left, settings.max_turn_length or left, self.context_length - len(read.ids), max_tokens or left))
        self._turns_started, self.turn_limited = turn + 1, room == settings.max_turn_length
        sampling = replace(settings.sampling, stop=(*settings.sampling.stop, *stop)) if stop else settings.sampling
        request = Request(list(read.ids), room, self._seed(turn, read), sampling, self.continues, read.media)
        generation = await self._generate(request)
        if len(generation.ids) > (left := self._require_tokens()):  # Calls beside this one have used some.
            kept = {name: getattr(generation, name)[:left] for name in ("ids", "log_probs", "versions")}
            generation = replace(generation, **kept, stop_reason="length")
        self._tokens_left -= len(generation.ids)
        trace.stop_reason = "stop" if len(generation.ids) == max_tokens else generation.stop_reason
        call = Call(read, generation, role, history, trained=trained, turn=len(trace.calls) + 1, opening=opening)
        self._read(call, context, stop)
        self._record(call, context)
        return call

    def count_tokens(self, messages: Prompt, tools: Tools | None = None) -> int:
        """The length of the prompt that a call would read. Nothing is recorded."""
        messages = with_pictures(messages) if isinstance(messages, list) else messages
        return len(self._context(messages, tools)[1].ids)

    def add_stored(self, messages: Prompt, reply: Message, tools: Tools | None = None, trained: bool = True) -> Call:
        """Record a given reply as the tokens that the model would have had to sample."""
        history, context = self._render(messages, tools)
        generation = Generation(self.renderer.write(context, reply))
        self._record(call := Call(context.input, generation, "", history, standard(reply), trained=trained), context)
        return call

    def _record(self, call: Call, context: Context) -> None:
        share_experts(call, self.trace.calls)
        self.trace.calls.append(call)
        self.trace.turns.append(call.reply)
        bisect.insort(self._recorded, (call, context), key=lambda pair: len(pair[0].messages))

    def _read(self, call: Call, context: Context, stop: Sequence[str]) -> None:
        """Fill in the call's reply and text."""
        ids = [*call.opening, *call.generation.ids] if call.opening else call.generation.ids
        reply = shown = call.reply = self.renderer.parse(context, ids)
        if "tool_calls" in reply:
            shown = self.renderer.parse(replace(context, tools=None), ids)
        call.text = shown["content"]
        if found := [string for string in stop if string in call.text]:
            call.stop = min(found, key=call.text.index)
            call.text, reply["content"] = (text.partition(call.stop)[0] for text in (call.text, reply["content"]))
        if self._for_agent:  # The same in a group's episodes, since an agent may write them into its prompt.
            for index, tool_call in enumerate(reply.get("tool_calls", ())):
                tool_call["id"] = f"call_{call.turn}_{index}"

    def _render(self, prompt: Prompt, tools: Tools | None) -> tuple[list[Message], Context]:
        """``_context``, noted in the trace. The first prompt has a limit of its own."""
        trace, first = self.trace, not (self._recorded or self._turns_started)
        prompt = with_pictures(prompt) if isinstance(prompt, list) else prompt
        limit = min(self.settings.max_prompt_length or math.inf, self.context_length - 1)
        if first and surely_exceeds(prompt, limit, self.renderer.tokenizer):
            trace.too_long = f"{trace.task.origin} has more tokens than the limit of {limit}"
            raise ContextFull(limit + 1, limit)
        history, context, new = self._context(prompt, tools, checked=first)
        if not first:
            trace.turns += context.messages[-new:]
        elif len(context.ids) > limit:
            trace.too_long = f"{trace.task.origin} has {len(context.ids)} tokens, and the limit is {limit}"
            raise ContextFull(len(context.ids), limit)
        else:
            trace.prompt, trace.too_long = prompt, ""
        return history, context

    def _context(
        self, prompt: Prompt, tools: Tools | None, checked: bool = False
    ) -> tuple[list[Message], Context, int]:
        """The conversation in the standard form, the context in which the model answers it, and how much is new."""
        task, shown = self.trace.task, self._shown
        if not prompt or not isinstance(prompt, str | list):
            raise InputError(f"{task.origin}: the prompt must be text or a list of messages, not {prompt!r:.80}.")
        tools = shown(tools)
        if self._recorded and (found := self._continued(messages := as_messages(prompt, task.system_prompt), tools)):
            call, before = found
            new = messages[len(call.messages) + 1 :]
            self._require_room(new)
            new, ids = list(map(standard, new)), [*call.opening, *call.generation.ids]
            if (written := self.renderer.sampled_text(before, ids)) != call.reply["content"] and not call.stop:
                call.reply["sampled_text"] = written
            return [*call.history, *new], self.renderer.extend(before, ids, call.reply, shown(new)), len(new)
        if not checked:
            self._require_room(prompt)
        if not self._for_agent:
            context = self.renderer.render(prompt, tools, task.system_prompt)
            return context.messages, context, len(context.messages)
        history = list(map(standard, as_messages(prompt, task.system_prompt)))
        context = self.renderer.render(shown(prompt if isinstance(prompt, str) else history), tools, task.system_prompt)
        return history, context, len(history)

    def _continued(self, messages: list[Message], tools: Tools | None) -> tuple[Call, Context] | None:
        """The longest recorded call that the messages go on from. Tool calls' ids tell equal replies apart."""
        found = None
        for call, context in reversed(self._recorded):
            size = len(call.messages)
            if found and size < len(found[0].messages):
                break
            same_tools = list(tools or ()) == list(context.tools or ())
            if len(messages) > size + 1 and same_tools and all(map(_same, messages, call.history)):
                if _call_ids(messages[size]) == _call_ids(call.reply):
                    return call, context
                found = found or (call, context)
        return found

    def _shown(self, value: Any) -> Any:
        """An agent puts any text anywhere: a web page in a summary, a tool's output in a new prompt."""
        return self.renderer.defused(value) if self._for_agent else value

    def _require_room(self, messages: Any) -> None:
        if surely_exceeds(messages, self.context_length, self.renderer.tokenizer):
            self._stop(ContextFull(self.context_length + 1, self.context_length))

    def _require_tokens(self) -> int:
        if self._tokens_left < 1:
            limit = self.settings.max_completion_length
            self._stop(
                LimitReached("length", f"The episode has sampled its {limit} tokens. See --max_completion_length.")
            )
        return self._tokens_left

    def _stop(self, limit: LimitReached) -> NoReturn:
        self.trace.stop_reason, self.turn_limited = limit.reason, False
        raise limit

    def _seed(self, turn: int, read: ModelInput) -> int:
        """An agent's parallel calls come in any order, so each is named by its prompt, and by how often that came."""
        name: tuple[int, ...] = (turn,)
        if self._for_agent:
            digest = xxhash.xxh64_intdigest(read.key.tobytes())
            self._asked[digest] += 1
            name = (self._asked[digest], digest)
        sample = self.trace.episode % self.settings.num_generations
        stream = np.random.SeedSequence(self.settings.seed, spawn_key=(self.trace.task.id, sample, *name))
        return int(stream.generate_state(1, np.uint64)[0]) >> 1


def _call_ids(reply: Message) -> list[Any]:
    return [call.get("id") for call in reply.get("tool_calls") or ()]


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
