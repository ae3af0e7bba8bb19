"""Reasoning has one form everywhere but in a model's own tokens: ``<think>reasoning</think>answer``."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

OPEN, CLOSE = "<think>", "</think>"

_ANY_TAG = re.compile(r"[<\[](/?)(?:think|thinking|reasoning)[>\]]", re.IGNORECASE)
"""Also the tags that a prompt may ask a model to use."""


def split_reasoning(message: Mapping[str, Any]) -> tuple[str | None, str]:
    """The reasoning and the answer of a message with a string as ``content``. Reasoning that never closes is all."""
    content = message["content"]
    if "reasoning_content" in message:
        return message["reasoning_content"], content
    thought, closed, answer = content.partition(CLOSE)
    before, opened, inside = thought.partition(OPEN)
    if before.strip() if opened else not closed:
        return None, content
    return (inside if opened else thought).strip("\n"), answer.lstrip("\n")


def inline_reasoning(message: Mapping[str, Any]) -> str:
    """The ``content``, after any ``reasoning_content`` as a block."""
    thought = message.get("reasoning_content")
    return message["content"] if thought is None else f"{OPEN}{thought}{CLOSE}{message['content']}"


def answer_starts(text: str) -> tuple[int, int]:
    """Where the answer starts if any later tags are its own text, and where it starts if they are tags."""
    first = len("".join(text.partition(CLOSE)[:2])) if text.lstrip().startswith(OPEN) else 0
    last = len("".join(text.rpartition(CLOSE)[:2]))
    return first, len(text) if text[last:].lstrip().startswith(OPEN) else last


def without_reasoning(text: str) -> str:
    """``text`` less its reasoning blocks, also one that never closes and one that the prompt opened."""
    kept: list[str] = []
    inside, start = False, 0
    for tag in _ANY_TAG.finditer(text):
        if not inside:
            kept = [] if tag[1] else [*kept, text[start : tag.start()]]
        inside, start = not tag[1], tag.end()
    return "".join(kept) + ("" if inside else text[start:])


def final_tag(text: str) -> str:
    """The reasoning tag with which ``text`` ends, if any."""
    ending = text[-100:].rstrip()
    return next((tag[0] for tag in _ANY_TAG.finditer(ending) if tag.end() == len(ending)), "")


def has_one_thought(text: str) -> bool:
    """Whether it is one block with text in it, which the prompt may have opened, and then an answer."""
    thought, _, answer = text.strip().removeprefix(OPEN).partition(CLOSE)
    return bool(thought.strip() and answer.strip()) and OPEN not in thought + answer and CLOSE not in answer


@dataclass(frozen=True)
class Marks:
    """How one model sets its reasoning apart.

    Attributes:
        open: Before the reasoning.
        close: After it.
        answer: Before the answer, such as the header of gpt-oss's final channel.
    """

    open: str = OPEN
    close: str = CLOSE
    answer: str = ""

    def write(self, text: str) -> str:
        """From the common form to the model's."""
        if self.open == OPEN:
            return text
        thought, answer = split_reasoning({"content": text})
        if thought is not None and CLOSE not in text:
            return self.open + thought
        return ("" if thought is None else self.open + thought + self.close) + self.answer + answer

    def read(self, text: str) -> str:
        """From the model's form to the common one."""
        if self.open != OPEN:
            text, *blocks = text.split(self.open.strip())
            for block in blocks:
                thought, closed, rest = block.partition(self.close.strip())
                text += OPEN + _ANY_TAG.sub("", thought) + (CLOSE if closed else "") + rest
        return text.replace(self.answer.strip(), "") if self.answer else text

    def opened_by(self, context: str) -> str:
        """The opening in the common form, if ``context`` ends with one."""
        ending = context[-len(self.open) - 32 :]
        return OPEN + ending[len(ending.rstrip()) :] if ending.rstrip().endswith(self.open.strip()) else ""

    def reopened(self, opened: str) -> str:
        """What ``opened_by`` gave, in the model's form again."""
        return opened.replace(OPEN, self.open.strip())
