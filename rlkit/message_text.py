"""Text for rewards of both kinds: those that take strings, and those that take messages.

This module imports nothing heavy, since a reward may send its arguments to a child process.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any


class MessageText(str):
    """A string, in which ``text[i]["content"]`` also reads message ``i`` of the conversation that it stands for."""

    messages: Sequence[Mapping[str, Any]]

    @classmethod
    def of(cls, text: str, messages: Sequence[Mapping[str, Any]]) -> MessageText:
        self = cls(text)
        self.messages = messages
        return self

    def __deepcopy__(self, memo: Any) -> MessageText:
        return self

    def __getitem__(self, index: Any) -> str:
        if not (isinstance(index, int) and -len(self.messages) <= index < len(self.messages)):
            return super().__getitem__(index)
        character = _Character(super().__getitem__(slice(index, index + 1 or None)))
        character.message = self.messages[index]
        return character


class _Character(str):
    """The character at an index, which also has the keys of the message at that index."""

    message: Mapping[str, Any]

    def __getitem__(self, key: Any) -> Any:
        return self.message[key] if isinstance(key, str) else super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.message.get(key, default)
