"""The part of a completion that a reward reads."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

Completion = str | Sequence[Mapping[str, Any]]
"""Plain text or, after a chat prompt, the messages that followed it."""

_REASONING_TAG = re.compile(r"[<\[](/?)(?:think|thinking|reasoning)[>\]]", re.IGNORECASE)


def message_text(message: Mapping[str, Any]) -> str:
    """A message's content, which may be a string, a list of typed parts, or missing beside a tool call."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def completion_text(completion: Completion) -> str:
    """The completion itself, or the text of its last assistant message. Never a tool's output."""
    if isinstance(completion, str):
        return completion
    return next((message_text(m) for m in reversed(completion) if m.get("role", "assistant") == "assistant"), "")


def without_reasoning(text: str) -> str:
    """``text`` less its reasoning blocks, also one that never closes and one that the prompt opened."""
    kept: list[str] = []
    inside, start = False, 0
    for tag in _REASONING_TAG.finditer(text):
        if not inside:
            kept = [] if tag[1] else [*kept, text[start : tag.start()]]
        inside, start = not tag[1], tag.end()
    return "".join(kept) + ("" if inside else text[start:])


def reply(message: Mapping[str, Any]) -> str:
    """What a message says outside its reasoning."""
    return without_reasoning(message_text(message))


def replies(completions: Sequence[Completion], prompts: Sequence[Any] | None = None) -> list[str]:
    """What each completion says outside its reasoning, given that a text prompt may end by opening a block."""
    texts = []
    for completion, prompt in zip(completions, prompts or [None] * len(completions), strict=True):
        ending = "".join(prompt[-100:].split()[-1:]) if isinstance(prompt, str) else ""
        tags = [tag[0] for tag in _REASONING_TAG.finditer(ending) if tag.end() == len(ending)]
        texts.append(without_reasoning("".join(tags) + completion_text(completion)))
    return texts


def references(answer: Any) -> list[str]:
    """The accepted answers in one cell of data, as text. An empty cell has none."""
    if isinstance(answer, list | tuple):
        return [text for item in answer for text in references(item)]
    if answer is None or answer != answer:
        return []
    if isinstance(answer, float):
        answer = int(answer) if answer.is_integer() and abs(answer) < 1e15 else f"{answer:.15g}"
    return [text] if (text := str(answer).strip()) else []
