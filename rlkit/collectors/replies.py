"""Stored replies as the tokens that a model would have had to sample."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Sequence

from rlkit.collectors.chat import Chat, Tools, as_messages
from rlkit.collectors.transcript import Tokens, Transcript
from rlkit.engines import Generation
from rlkit.envs import Message, Prompt
from rlkit.errors import InputError

_PROBE = "rlkit_probe"


class Replies:
    """Plays stored turns through the collector's own ``Transcript``, so that each gets the collector's context."""

    def __init__(self, chat: Chat, system_prompt: str | None = None) -> None:
        self.chat, self.system_prompt = chat, system_prompt

    def rows(self, prompt: Prompt, completion: Prompt, tools: Tools | None = None) -> list[Tokens]:
        """The ``id`` and ``sampled`` of each row: one, unless the template rewrites earlier turns."""
        if not prompt:
            raise InputError('"chosen" and "rejected" do not start alike, so they have no prompt. Add a "prompt".')
        transcript = Transcript(self.chat, prompt, self.system_prompt, tools)
        history = as_messages(prompt, self.system_prompt)
        turns = as_reply(completion)
        while turns[-1]["role"] != "assistant":
            turns.pop()
        for is_reply, run in itertools.groupby(turns, lambda message: message["role"] == "assistant"):
            messages = list(run)
            if not is_reply:
                transcript.add_messages(messages)
            elif len(messages) > 1:
                raise InputError("two assistant messages follow each other. Join them into one.")
            else:
                transcript.add_turn(Generation(self._ids(prompt, history, messages[0], tools)))
            history += messages
        return transcript.token_rows()

    def _ids(self, prompt: Prompt, history: list[Message], reply: Message, tools: Tools | None) -> list[int]:
        if self.chat.is_plain(prompt):
            context, end = history[-1]["content"], self.chat.tokenizer.eos_token or ""
            text = reply["content"].removesuffix(end) + end
        else:
            context = self.chat.render(history, tools)
            text = self._text(context, history, reply, tools)
        if calls := [call for call in reply.get("tool_calls", ()) if call["function"]["name"] not in text]:
            raise InputError(
                f'the chat template does not show the call of {calls[0]["function"]["name"]}. Is "tools" missing?'
            )
        return self.chat.encode_after(context, text)

    def _text(self, context: str, history: list[Message], reply: Message, tools: Tools | None) -> str:
        """What follows ``context``, up to the end token."""
        closing, end = self._closing
        content = reply["content"] if isinstance(reply["content"], str) else ""
        if history[-1]["role"] == "assistant":  # The prompt has begun the reply.
            return content + end
        if opened := context.rstrip().endswith("<think>"):
            content = content.lstrip().removeprefix("<think>").lstrip()
        whole = self.chat.render([*history, reply], tools, to_continue=False)
        shared = len(os.path.commonprefix([context, whole]))  # noqa: RUF071
        text = whole[shared:]
        text = text.removesuffix(closing) + end if text.endswith(closing) else text.rstrip()
        if shared == len(context) and _squeezed(content) in _squeezed(text):
            return text
        # The template drops reasoning even from the last turn, or opens a turn to be sampled in another way.
        said = content.rpartition("</think>")[2].strip()
        rest = text.partition(said)[2] if said else text
        if opened and "</think>" not in content:  # Or the answer would be learnt as reasoning.
            content = f"{reply.get('reasoning_content', '')}</think>{content}"
        return content + (rest if reply.get("tool_calls") else end)

    @functools.cached_property
    def _closing(self) -> tuple[str, str]:
        """What the template puts after a reply, and the part of that which the model writes: up to its end token."""
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _PROBE}]
        closing = self.chat.render(turns, to_continue=False).rpartition(_PROBE)[2]
        added = [token.content for token in self.chat.tokenizer.added_tokens_decoder.values() if token.content.strip()]
        ends = [closing.index(token) + len(token) for token in added if token in closing]
        return closing, closing[: min(ends)] if ends else self.chat.tokenizer.eos_token or ""


def as_reply(completion: Prompt | Sequence[Message]) -> list[Message]:
    """A string is one assistant message."""
    return [{"role": "assistant", "content": completion}] if isinstance(completion, str) else list(completion)


def _squeezed(text: str) -> str:
    return "".join(text.split())
