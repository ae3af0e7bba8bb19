"""The part of a completion that a reward reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rlkit.chat.reasoning import final_tag, without_reasoning

Completion = str | Sequence[Mapping[str, Any]]
"""Plain text or, after a chat prompt, the messages that followed it."""


def message_text(message: Mapping[str, Any]) -> str:
    """A message's content, which may be a string, a list of typed parts, or missing beside a tool call."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def completion_text(completion: Completion) -> str:
    """The completion itself, or the text of its last assistant message. Never a tool's output."""
    if isinstance(completion, str):
        return completion
    return next((message_text(m) for m in reversed(completion) if m.get("role", "assistant") == "assistant"), "")


def reply(message: Mapping[str, Any]) -> str:
    """What a message says outside its reasoning."""
    return without_reasoning(message_text(message))


def replies(completions: Sequence[Completion], prompts: Sequence[Any] | None = None) -> list[str]:
    """What each completion says outside its reasoning, given that a text prompt may end by opening a block."""
    tags = [final_tag(p) if isinstance(p, str) else "" for p in prompts or [None] * len(completions)]
    return [without_reasoning(tag + completion_text(c)) for tag, c in zip(tags, completions, strict=True)]
