"""Tells that messages are far too long without tokenising all of them, which takes hundreds of bytes a character."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

_PIECE = 16_384
_SLACK = 16
"""The most tokens that a cut between two pieces is taken to add."""


def surely_exceeds(messages: Any, limit: float, tokenizer: Any) -> bool:
    """Whether their text alone has over ``limit`` tokens. Short text is not looked at, and gives ``False``."""
    texts = list(_texts(messages))
    if sum(map(len, texts)) <= max(limit, _PIECE):
        return False
    text, count = "".join(texts), 0
    for start in range(0, len(text), _PIECE):
        piece = text[start : start + _PIECE].encode(errors="replace").decode()
        count += len(tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]) - _SLACK
        if count > limit:
            return True
    return False


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _texts(value.get("content", value.get("text")))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)
