"""Batches of stored conversations."""

from __future__ import annotations

import itertools
import logging
import os
from collections.abc import Mapping
from typing import Any, Self

from tensordict import TensorDict

from rlkit.collectors.chat import Chat, as_messages
from rlkit.collectors.conversations import Conversation, Conversations
from rlkit.collectors.replies import Replies, as_reply
from rlkit.collectors.transcript import Tokens
from rlkit.data import from_rows
from rlkit.errors import InputError, expect

logger = logging.getLogger(__name__)

_MOST_SKIPPED = 1000


class ConversationCollector:
    """An endless iterator of batches in which the assistant's tokens, with its end tokens, are ``sampled``.

    A conversation is a group. A pair is a group of two episodes, with a ``reward`` of 1 for the chosen and 0 for
    the rejected.

    Args:
        conversations: The data.
        tokenizer: Its own chat template is used.
        prompts_per_step: Conversations, or pairs, in a batch.
        max_length: One with a longer row is skipped and counted, and the next takes its place.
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
        expect(tokenizer, "encode", "a tokenizer such as policy.tokenizer")
        if prompts_per_step < 1 or (max_length is not None and max_length < 1):
            raise InputError(f"prompts_per_step and max_length must be above 0, not {prompts_per_step}, {max_length}.")
        if whole_texts and (system_prompt or raw_prompts or chat_template_kwargs):
            raise InputError("A reward model is given no system_prompt, raw_prompts or chat_template_kwargs.")
        self.conversations, self.prompts_per_step = conversations, prompts_per_step
        self.max_length, self.whole_texts = max_length, whole_texts
        self._replies = Replies(Chat(tokenizer, raw_prompts, chat_template_kwargs), system_prompt)
        self._raw_replies = Replies(Chat(tokenizer, raw=True), system_prompt)
        self.metrics = {"prompts/skipped": 0.0}
        self._too_long = ""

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
        self.metrics = {"prompts/skipped": 0.0}
        rows = [row for one in itertools.islice(self.conversations, limit) for row in self._rows(one)]
        if not rows:
            raise self._all_too_long()
        return from_rows(rows)

    def state_dict(self) -> dict[str, Any]:
        return self.conversations.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.conversations.load_state_dict(state)

    def _all_too_long(self) -> InputError:
        return InputError(f"Every conversation is too long: {self._too_long}. See --max_length.")

    def _rows(self, one: Conversation) -> list[dict[str, Any]]:
        """Empty if it is too long."""
        replies = self._raw_replies if one.raw else self._replies
        try:
            if self.whole_texts:
                sides = self._whole(one)
            else:
                sides = [replies.rows(one.prompt, completion, one.tools) for completion in one.completions]
        except InputError as error:
            raise InputError(f"{one.origin}: {error}") from None
        length = max(len(tokens["id"]) for side in sides for tokens in side)
        if self.max_length and length > self.max_length:
            known = bool(self._too_long)
            self._too_long = f"{one.origin} has {length} tokens, and the limit is {self.max_length}"
            if not known:
                logger.warning("%s. Such conversations are skipped, and counted in prompts/skipped.", self._too_long)
            self.metrics["prompts/skipped"] += 1
            return []
        return [
            {"tokens": tokens, "group": one.id, "episode": one.id * len(sides) + i, "part": part}
            | ({"reward": 1.0 - i} if self.conversations.pairs else {})
            for i, side in enumerate(sides)
            for part, tokens in enumerate(side)
        ]

    def _whole(self, one: Conversation) -> list[list[Tokens]]:
        """``sampled`` marks where the sides differ."""
        chat = self._replies.chat
        texts = [
            chat.encode(one.prompt + completion, True)
            if isinstance(one.prompt, str) and isinstance(completion, str)
            else chat.encode(chat.render([*as_messages(one.prompt), *as_reply(completion)], to_continue=False))
            for completion in one.completions
        ]
        start = max(1, len(os.path.commonprefix(texts)))  # type: ignore[arg-type]  # noqa: RUF071
        return [[{"id": ids, "sampled": [i >= start for i in range(len(ids))]}] for ids in texts]
