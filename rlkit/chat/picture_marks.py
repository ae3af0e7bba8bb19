"""Pictures in a template's text. Each stands there as a mark, so that texts compare and join with their pictures."""

from __future__ import annotations

import functools
import re
import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from rlkit.chat.messages import Message, Tools, as_content
from rlkit.errors import InputError
from rlkit.pictures import Picture

_SECRET = secrets.token_hex(8)
"""So that no text can spell a mark."""
_MARK = re.compile(f"{_SECRET}([0-9a-f]{{64}})")
_SPELT = f"{_SECRET}-"
_marked: weakref.WeakValueDictionary[str, Picture] = weakref.WeakValueDictionary()


def marked(message: Message) -> Message:
    """A standard message with text as its content."""
    if isinstance(content := message["content"], str):
        return message
    return message | {"content": "".join(part["text"] if "text" in part else _mark(part["image"]) for part in content)}


def pieces(text: str) -> list[str | Picture]:
    """Texts and pictures in turn, with a text at each end."""
    if _SECRET not in text:
        return [text]
    return [_marked[piece] if i % 2 else piece for i, piece in enumerate(_MARK.split(text))]


def pictures(text: str) -> list[Picture]:
    return pieces(text)[1::2]  # type: ignore[return-value]


def has_marks(message: Message) -> bool:
    return _SECRET in message["content"]


def render_marked(template: Callable[..., str], messages: Sequence[Message], tools: Tools | None, token: str) -> str:
    """The text that ``template`` gives messages with marks. Each picture is a mark again there, and not ``token``.

    Many templates show pictures only for the user. In other messages they are then written as they are for the user.
    """
    messages, tools = _replaced([messages, tools], token, _SPELT)
    apply = functools.partial(template, tools=tools)
    calls = [call["id"] for message in messages for call in message.get("tool_calls", ())]
    results = [message.get("tool_call_id") for message in messages if message["role"] == "tool"]
    # Some templates put results in the order of their calls, which would give them each other's pictures.
    text = _with_parts(apply, messages, token) if results == calls[: len(results)] or not calls else None
    if text is None:
        before, after = _frame(apply, token)
        framed = [m | {"content": _MARK.sub(lambda x: before + x[0] + after, m["content"])} for m in messages]
        mixed = [own if own["role"] == "user" else other for own, other in zip(messages, framed, strict=True)]
        text = _with_parts(apply, mixed, token, "user")
    if text is None or len(pictures(text)) != sum(len(pictures(message["content"])) for message in messages):
        raise InputError("it does not show each of their pictures once.")
    return text.replace(_SPELT, token)


def _with_parts(
    apply: Callable[[Sequence[Message]], str], messages: Sequence[Message], token: str, role: str | None = None
) -> str | None:
    """With the pictures of ``role``, or all, as parts. ``None`` unless the template writes ``token`` for each."""
    shown, marks = list(messages), []
    for i, message in enumerate(messages):
        if has_marks(message) and role in (None, message["role"]):
            parts = as_content(pieces(message["content"]))
            if not isinstance(parts, str):
                marks += [_mark(part.pop("image")) for part in parts if "image" in part]
                shown[i] = message | {"content": parts}
    try:
        texts = apply(shown).split(token)
    except Exception:
        if role:
            raise
        return None
    return "".join(map(str.__add__, texts, [*marks, ""])) if len(texts) == len(marks) + 1 else None


def _frame(apply: Callable[[Sequence[Message]], str], token: str) -> tuple[str, str]:
    """What the template writes before and after the token of a user's picture."""
    edge = {"type": "text", "text": _SPELT}
    text = apply([{"role": "user", "content": [edge, {"type": "image"}, edge]}])
    before, found, after = text.partition(_SPELT)[2].rpartition(_SPELT)[0].partition(token)
    return (before, after) if found else ("", "")


def _mark(picture: Picture) -> str:
    _marked[picture.digest.hex()] = picture
    return _SECRET + picture.digest.hex()


def _replaced(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(item, old, new) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replaced(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value
