"""An episode as messages and as tokens. Sampled tokens are kept as they were drawn, and never tokenised again."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlkit.collectors.chat import Chat, Tools, as_messages
from rlkit.data.batch import TOKEN_TYPES
from rlkit.engines import Generation
from rlkit.envs import Message, Prompt
from rlkit.errors import InputError

Tokens = dict[str, Any]
"""The token fields of one row, as ``from_rows`` takes them."""

_SAMPLED_TEXT = "sampled_text"
"""Where a turn keeps what the model wrote, if its content leaves out some of that: calls, or special tokens."""
_OPEN_REASONING = re.compile(r"<think>\s*$")


@dataclass
class _Span:
    """A sampled turn, and where it stands."""

    row: int
    start: int
    generation: Generation
    reward: float = 0.0

    @property
    def end(self) -> int:
        return self.start + len(self.generation.ids)


class Transcript:
    """While the template only appends, an episode is one row.

    When it rewrites what the model has read or written (it drops reasoning, say), a new row starts, so that each
    token stays in the context that it was drawn in.

    Attributes:
        turns: The messages after the prompt.
        reply: The text of the latest turn.
    """

    def __init__(
        self, chat: Chat, prompt: Prompt, system_prompt: str | None = None, tools: Tools | None = None
    ) -> None:
        self.chat, self.prompt, self.tools = chat, prompt, tools
        self._plain = chat.is_plain(prompt)
        if self._plain and tools:
            raise InputError("Tools need a chat template, and prompts that are not raw.")
        self._opening = as_messages(prompt, system_prompt)
        self._is_begun = self._opening[-1]["role"] == "assistant"
        self._text = (
            "\n\n".join(m["content"] for m in self._opening) if self._plain else chat.render(self._opening, tools)
        )
        self.turns: list[Message] = []
        self.reply = self._opened = ""
        self._rows = [chat.encode(self._text, self._plain).copy()]
        self._spans: list[_Span] = []

    @property
    def ids(self) -> list[int]:
        """What the model has before it."""
        return self._rows[-1]

    def sampled_ids(self) -> list[int]:
        return list(itertools.chain.from_iterable(span.generation.ids for span in self._spans))

    def add_turn(self, generation: Generation) -> Message:
        """Record what the model wrote, and return it as the assistant's message."""
        chat, ids = self.chat, generation.ids
        # Where the template opens the reasoning block, the reply gets the tag too: otherwise reasoning that was
        # cut off would look like an answer.
        opened = _OPEN_REASONING.search(self._text[-32:]) if self.turns or not self._is_begun else None
        self._opened = opened[0] if opened else ""
        self.reply = self._opened + chat.decode(ids, chat.hidden)
        message = {"role": "assistant", "content": self.reply}
        if self.tools:
            message = chat.tool_format.parse(ids, self._opened + chat.decode(ids, chat.hidden_from_calls), self.ids)
        self.turns.append(message)
        self._spans.append(_Span(len(self._rows) - 1, len(self.ids), generation))
        self.ids.extend(ids)
        return message

    def add_reward(self, reward: float) -> None:
        """Credit the last sampled token."""
        self._spans[-1].reward += reward

    def add_messages(self, messages: Sequence[Message] | str) -> None:
        """Extend the context by the env's answer to the latest turn, up to where the model writes again."""
        chat, ids, turn = self.chat, self._spans[-1].generation.ids, self.turns[-1]
        sampled = chat.decode(ids)
        written = self._opened + sampled.removesuffix(chat.hidden.get(ids[-1], ""))
        # What a template's own parser has read, that template can write again.
        if written != turn["content"] and not (self.tools and chat.tool_format.has_parser):
            turn[_SAMPLED_TEXT] = written
        answer = chat.defused(as_messages(messages))
        self.turns += answer
        before = self._text + sampled
        if self._plain:
            self._text = before + "".join(message["content"] for message in answer)
        else:
            self._text = chat.render(self._conversation(), self.tools)
        if self._text.startswith(before):
            self.ids.extend(chat.encode_after(before, self._text[len(before) :]))
        else:
            self._rows.append(chat.encode(self._text).copy())

    def token_rows(self) -> list[Tokens]:
        """Each row up to its last sampled token. Turns that no engine drew have no log-probs or versions."""
        rows = []
        for number, own in itertools.groupby(self._spans, lambda span: span.row):
            spans = list(own)
            size, drawn = spans[-1].end, bool(spans[-1].generation.log_probs)
            names = ("sampled", "engine_log_prob", "policy_version", "reward") if drawn else ("sampled",)
            row: Tokens = {"id": self._rows[number][:size]}
            row |= {name: np.zeros(size, TOKEN_TYPES.get(name, np.float32)) for name in names}
            for span in spans:
                place = slice(span.start, span.end)
                row["sampled"][place] = True
                if drawn:
                    row["engine_log_prob"][place] = span.generation.log_probs
                    row["policy_version"][place] = span.generation.versions
                    row["reward"][place.stop - 1] = span.reward
            rows.append(row)
        return rows

    def _conversation(self) -> list[Message]:
        """For the template: each turn as it was written, or the episode would need a new row."""
        turns = [{"role": m["role"], "content": m[_SAMPLED_TEXT]} if _SAMPLED_TEXT in m else m for m in self.turns]
        if not self._is_begun:
            return [*self._opening, *turns]
        *earlier, begun = self._opening
        return [*earlier, turns[0] | {"content": begun["content"] + turns[0]["content"]}, *turns[1:]]
