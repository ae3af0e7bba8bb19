"""Rewards that follow from a completion's text or length alone."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from rlkit.chat.reasoning import has_one_thought
from rlkit.errors import InputError
from rlkit.rewards.references import references
from rlkit.rewards.reward import RewardFunction
from rlkit.rewards.text import Completion, completion_text, replies


def exact_match(completions: Sequence[Completion], answer: Sequence[Any], **kwargs: Any) -> list[float | None]:
    """1 where the text outside any reasoning block is ``answer``, or one of a list of them, once stripped."""
    pairs = zip(replies(completions, kwargs.get("prompts")), map(references, answer), strict=True)
    return [float(reply.strip() in accepted) if accepted else None for reply, accepted in pairs]


def think_format(completions: Sequence[Completion], **kwargs: Any) -> list[float]:
    """1 for one ``<think>`` block with text in it, and then a reply. The prompt may have opened the block."""
    return [float(has_one_thought(completion_text(completion))) for completion in completions]


def regex_format(pattern: str) -> RewardFunction:
    """A reward of 1 where the whole completion, less outer spaces, matches ``pattern``. A dot matches line ends."""
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise InputError(f"The pattern {pattern!r} is not a regular expression: {error}.") from None

    def regex_format(completions: Sequence[Completion]) -> list[float]:
        return [float(bool(compiled.fullmatch(completion_text(completion).strip()))) for completion in completions]

    return regex_format


def length_penalty(max_tokens: int, free_tokens: int = 0) -> RewardFunction:
    """A reward of 0 up to ``free_tokens``, which falls linearly to -1 at ``max_tokens`` and stays there."""
    if not 0 <= free_tokens < max_tokens:
        raise InputError(f"length_penalty needs 0 <= free_tokens < max_tokens. Got {free_tokens} and {max_tokens}.")

    def length_penalty(completion_ids: Sequence[Sequence[int]]) -> list[float]:
        return [max(-1.0, min(0.0, (free_tokens - len(ids)) / (max_tokens - free_tokens))) for ids in completion_ids]

    return length_penalty
