"""An episode as messages and as tokens. Sampled tokens are kept as they were drawn, and never tokenised again."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rlkit.chat import Renderer, Tools, as_messages
from rlkit.data.batch import TOKEN_TYPES
from rlkit.engines import Generation
from rlkit.envs import Message, Prompt

Tokens = dict[str, Any]
"""The token fields of one row, as ``from_rows`` takes them."""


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
        self, renderer: Renderer, prompt: Prompt, system_prompt: str | None = None, tools: Tools | None = None
    ) -> None:
        self.renderer, self.prompt = renderer, prompt
        self.turns: list[Message] = []
        self.reply = ""
        self._context = renderer.render(prompt, tools, system_prompt)
        self._rows = [self._context.ids.copy()]
        self._spans: list[_Span] = []

    @property
    def ids(self) -> list[int]:
        """What the model has before it."""
        return self._rows[-1]

    def sampled_ids(self) -> list[int]:
        return list(itertools.chain.from_iterable(span.generation.ids for span in self._spans))

    def add_turn(self, generation: Generation) -> Message:
        """Record what the model wrote, and return it as the assistant's message."""
        message = self.renderer.parse(self._context, generation.ids)
        self.reply = message["content"]
        if "tool_calls" in message:
            self.reply = self.renderer.parse(replace(self._context, tools=None), generation.ids)["content"]
        self._spans.append(_Span(len(self._rows) - 1, len(self.ids), generation))
        self.turns.append(message)
        self.ids.extend(generation.ids)
        return message

    def add_stored(self, message: Message, trained: bool = True) -> None:
        """Record a stored reply as the tokens that the model would have had to sample."""
        ids = self.renderer.write(self._context, message)
        if trained:
            self._spans.append(_Span(len(self._rows) - 1, len(self.ids), Generation(ids)))
        self.turns.append(dict(message))
        self.ids.extend(ids)

    def add_reward(self, reward: float) -> None:
        """Credit the last sampled token."""
        self._spans[-1].reward += reward

    def add_messages(self, messages: Sequence[Message] | str) -> None:
        """Extend the context by the env's answer to the latest turn, up to where the model writes again."""
        ids, turn, answer = self.ids[len(self._context.ids) :], self.turns[-1], as_messages(messages)
        if (written := self.renderer.sampled_text(self._context, ids)) != turn["content"]:
            turn["sampled_text"] = written
        self._context = self.renderer.extend(self._context, ids, turn, answer)
        self.turns += self._context.messages[len(self._context.messages) - len(answer) :]
        if self._context.extends:
            self._rows.pop()
        self._rows.append(self._context.ids.copy())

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
