"""Batches of stored conversations."""

from __future__ import annotations

import itertools
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from tensordict import TensorDict

from rlkit.chat import Renderer, as_messages
from rlkit.chat.processor import Processor
from rlkit.data import from_rows
from rlkit.data.media import input_row
from rlkit.episodes import Session, Trace, to_rows
from rlkit.errors import InputError, expect
from rlkit.tasks import Message, Prompt
from rlkit.tasks.conversations import Conversation, Conversations, is_trained

logger = logging.getLogger(__name__)

_MOST_SKIPPED = 1000
_HELD_OUT_TOKENS = 65_536
"""The most tokens, with padding, in one of ``batches``."""


class ConversationCollector:
    """An endless iterator of batches whose loss mask, ``sampled``, covers the assistant's tokens and EOS.

    A conversation is a group. A pair is a group of two episodes, with a ``reward`` of 1 for the chosen and 0 for
    the rejected.

    Args:
        conversations: The data.
        tokenizer: Its own chat template is used. For images, pass ``policy.processor`` instead.
        prompts_per_step: Conversations, or pairs, in a batch.
        max_length: A conversation with a longer row is skipped and counted, and the next takes its place.
        whole_texts: For a reward model: each side is one row, as ``rlkit.rewards.RewardModel`` will read it.
        system_prompt: Put before a prompt that has no system message.
        raw_prompts: Give the model a string prompt as it is, and not as a user message.
        chat_template_kwargs: For the chat template, such as ``enable_thinking``.
    """

    def __init__(
        self,
        conversations: Conversations,
        tokenizer: Any,
        prompts_per_step: int = 8,
        *,
        max_length: int | None = None,
        whole_texts: bool = False,
        system_prompt: str | None = None,
        raw_prompts: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        expect(conversations, "pairs", "rlkit.Conversations(data)")
        if not isinstance(tokenizer, Processor):
            expect(tokenizer, "batch_decode", "a tokenizer such as policy.tokenizer")
        if prompts_per_step < 1 or (max_length is not None and max_length < 1):
            raise InputError(f"prompts_per_step and max_length must be above 0, not {prompts_per_step}, {max_length}.")
        if whole_texts and (system_prompt or raw_prompts or chat_template_kwargs):
            raise InputError("A reward model is given no system_prompt, raw_prompts or chat_template_kwargs.")
        self.conversations, self.prompts_per_step = conversations, prompts_per_step
        self.max_length, self.whole_texts = max_length, whole_texts
        self.system_prompt = system_prompt
        self._renderer = Renderer(tokenizer, raw_prompts, chat_template_kwargs)
        self._raw_renderer = Renderer(self._renderer.processor or tokenizer, raw=True)
        self.metrics = {"prompts/skipped": 0.0}
        self._too_long = ""
        for example in conversations.examples:  # What the template cannot show stops the run now.
            self._unchecked_rows(example)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> TensorDict:
        groups: list[list[dict[str, Any]]] = []
        self.metrics = {"prompts/skipped": 0.0}
        # Any stretch of twice the data's size holds a whole epoch.
        limit = 2 * self.conversations.size if self.conversations.size else _MOST_SKIPPED
        while len(groups) < self.prompts_per_step:
            drawn = (self._rows(self.conversations.draw()) for _ in range(limit))
            if not (rows := next(filter(None, drawn), None)):
                raise self._all_too_long()
            groups.append(rows)
        return from_rows([row for rows in groups for row in rows])

    def once(self, limit: int | None = None) -> TensorDict:
        """The first ``limit`` conversations, or all, in their own order and as one batch: a held-out set."""
        return from_rows([row for rows in self._first(limit) for row in rows])

    def batches(self, limit: int | None = None) -> list[TensorDict]:
        """The conversations of ``once``, in batches of similar lengths, which need little padding."""
        batches: list[list[dict[str, Any]]] = []
        for rows in sorted(self._first(limit), key=_longest):
            if not batches or (len(batches[-1]) + len(rows)) * _longest(rows) > _HELD_OUT_TOKENS:
                batches.append([])
            batches[-1] += rows
        return [from_rows(rows) for rows in batches]

    def state_dict(self) -> dict[str, Any]:
        return self.conversations.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.conversations.load_state_dict(state)

    def _first(self, limit: int | None) -> list[list[dict[str, Any]]]:
        self.metrics = {"prompts/skipped": 0.0}
        groups = [rows for one in itertools.islice(self.conversations, limit) if (rows := self._rows(one))]
        if not groups:
            raise self._all_too_long()
        return groups

    def _all_too_long(self) -> InputError:
        return InputError(f"Every conversation is too long: {self._too_long}. See --max_length.")

    def _rows(self, one: Conversation) -> list[dict[str, Any]]:
        """Empty if it is too long."""
        rows = self._unchecked_rows(one)
        length = _longest(rows)
        if self.max_length and length > self.max_length:
            known = bool(self._too_long)
            self._too_long = f"{one.task.origin} has {length} tokens, and the limit is {self.max_length}"
            if not known:
                logger.warning("%s. Such conversations are skipped, and counted in prompts/skipped.", self._too_long)
            self.metrics["prompts/skipped"] += 1
            return []
        return rows

    def _unchecked_rows(self, one: Conversation) -> list[dict[str, Any]]:
        try:
            sides = self._whole(one) if self.whole_texts else [self._replayed(one, side) for side in one.completions]
        except InputError as error:
            raise InputError(f"{one.task.origin}: {error}") from None
        return [
            row
            | {"group": one.task.id, "episode": one.task.id * len(sides) + i}
            | ({"reward": 1.0 - i} if self.conversations.pairs else {})
            for i, side in enumerate(sides)
            for row in side
        ]

    def _replayed(self, one: Conversation, completion: Prompt) -> list[dict[str, Any]]:
        """Each turn gets the context that it would be sampled in: one row, unless the template rewrites turns."""
        task = replace(one.task, system_prompt=one.task.system_prompt or self.system_prompt)
        session = Session(Trace(task), self._raw_renderer if one.raw else self._renderer)
        turns = session.renderer.template.one_call_a_turn(_as_reply(completion))
        while not is_trained(turns[-1]):
            turns.pop()
        history: Any = one.prompt
        for before, message in itertools.pairwise([{"role": None}, *turns]):
            if message["role"] != "assistant":
                history.append(message)
            elif before["role"] == "assistant":
                raise InputError("two assistant messages follow each other. Join them into one.")
            else:
                history = session.add_stored(history, message, task.tools, is_trained(message)).history
        return to_rows(session.trace)

    def _whole(self, one: Conversation) -> list[list[dict[str, Any]]]:
        """``sampled`` marks where the sides differ."""
        renderer = self._renderer
        texts = [
            renderer.input(one.prompt + completion, True)
            if isinstance(one.prompt, str) and isinstance(completion, str)
            else renderer.input(renderer.text([*as_messages(one.prompt), *_as_reply(completion)]))
            for completion in one.completions
        ]
        start = max(1, len(os.path.commonprefix([text.key.tolist() for text in texts])))  # type: ignore[arg-type]  # noqa: RUF071
        return [[input_row(text, start)] for text in texts]


def _as_reply(completion: Prompt) -> list[Message]:
    return [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion


def _longest(rows: list[dict[str, Any]]) -> int:
    return max(len(row["tokens"]["id"]) for row in rows)
