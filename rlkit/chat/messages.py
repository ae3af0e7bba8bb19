"""One form of a message, from the forms in which data sets and clients have it."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from rlkit.errors import InputError
from rlkit.pictures import Picture, is_picture_part

Message = dict[str, Any]
Tools = Sequence[dict[str, Any]]

MALFORMED = "tool_call_error"
"""The key of an assistant message that says why its tool call could not be read."""
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
CALL_SHAPE = '{"name": ..., "arguments": {...}}'
_DEEPEST = 64
"""Templates write nested values by recursion."""


def as_messages(prompt: str | Sequence[Message], system_prompt: str | None = None) -> list[Message]:
    """A string is one user message. ``system_prompt`` goes first, unless the prompt has its own."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [dict(m) for m in prompt]
    if system_prompt and not (messages and messages[0]["role"] in ("system", "developer")):
        messages.insert(0, {"role": "system", "content": system_prompt})
    return messages


def standard(message: Mapping[str, Any]) -> Message:
    """A copy with a string as ``content``, any separate reasoning as ``reasoning_content``, and decoded arguments.

    With pictures, ``content`` has parts: ``{"type": "text", "text": ...}`` and ``{"type": "image", "image": Picture}``.
    No file or URL is opened.
    """
    result = {key: value for key, value in message.items() if value is not None}
    thoughts = [thought for key in REASONING_KEYS if (thought := result.pop(key, None))][:1]
    content = result.get("content", "")
    parts = [*content] if isinstance(content, list) else [content]
    parts += [{"type": "audio"}] if result.get("audio") else []
    pieces: list[str | Picture] = []
    for beside in (result.pop(key) for key in ("image", "images") if key in result):
        pieces += map(Picture.of, beside if isinstance(beside, list) else [beside])
    for part in parts:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if is_picture_part(part):
            pieces.append(Picture.of(part))
        elif kind is None:
            pieces.append(part if isinstance(part, str) else json.dumps(part, ensure_ascii=False, default=str))
        elif kind in ("text", "input_text", "output_text") and isinstance(part.get("text"), str):
            pieces.append(part["text"])
        elif kind in REASONING_KEYS and isinstance(thought := part.get(kind) or part.get("text"), str):
            thoughts.append(thought)
        else:
            raise InputError(
                f"A {result['role']} message has a part of type {kind!r:.40}. Only text and pictures are supported."
            )
    result["content"] = as_content(pieces)
    if result["role"] == "assistant" and not isinstance(result["content"], str):
        raise InputError("An assistant message has a picture, which a model cannot write.")
    if thoughts:
        result["reasoning_content"] = "".join(map(str, thoughts))
    if result["role"] == "function":  # With function_call, this is OpenAI's older format.
        result["role"] = "tool"
    older = result.pop("function_call", None)
    if calls := result.pop("tool_calls", None) or (older and [older]):
        try:
            result["tool_calls"] = [standard_call(call) for call in calls]
        except (TypeError, ValueError):
            raise InputError(f'a tool call is not {{"function": {CALL_SHAPE}}}: {calls!r:.80}.') from None
    return result


def as_content(pieces: Sequence[str | Picture]) -> str | list[dict[str, Any]]:
    """The standard ``content`` for texts and pictures in this order."""
    parts: list[dict[str, Any]] = []
    for is_text, run in itertools.groupby(pieces, lambda piece: isinstance(piece, str)):
        if not is_text:
            parts += [picture.part() for picture in run]  # type: ignore[union-attr]
        elif text := "".join(run):  # type: ignore[arg-type]
            parts.append({"type": "text", "text": text})
    return parts if any(part["type"] == "image" for part in parts) else "".join(part["text"] for part in parts)


def with_pictures(prompt: Any) -> Any:
    """A prompt in which the messages that have pictures are in the standard form. The rest stays as it is."""
    if isinstance(prompt, str) or not has_pictures(prompt):
        return prompt
    return [standard(message) if _has_picture(message) else message for message in prompt]


def with_data_urls(messages: Sequence[Message]) -> list[Message]:
    """Messages whose pictures are in the form of OpenAI's Chat Completions, which is JSON."""

    def sendable(part: Any) -> Any:
        if not is_picture_part(part):
            return part
        return {"type": "image_url", "image_url": {"url": Picture.of(part).data_url()}}

    return [
        m | {"content": list(map(sendable, m["content"]))} if _has_picture(m) else m for m in with_pictures(messages)
    ]


def has_pictures(messages: Sequence[Any]) -> bool:
    """In any form, or a place for one."""
    return any(map(_has_picture, messages))


def _has_picture(message: Any) -> bool:
    if not isinstance(message, dict):
        return False
    if message.get("image") is not None or message.get("images") is not None:
        return True
    content = message.get("content")
    return not isinstance(content, str) and any(
        map(is_picture_part, content if isinstance(content, list) else [content])
    )


def pictures_in(messages: str | Sequence[Message]) -> list[Picture]:
    """The pictures of messages in the standard form, in order."""
    contents = () if isinstance(messages, str) else (message.get("content") for message in messages)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [Picture.of(part) for part in parts if is_picture_part(part)]


def text_of(content: str | Sequence[Mapping[str, Any]]) -> str:
    """A standard ``content`` as text for people, with a note such as ``<picture 640x480 ...>`` for each picture."""
    return content if isinstance(content, str) else "".join(str(part[part["type"]]) for part in content)


def standard_call(call: Any) -> dict[str, Any]:
    """``{"type", "function": {"name", "arguments"}}``, with its ``id`` if it has one. Raises ``ValueError``."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"Expecting {CALL_SHAPE}")
    arguments: Any = next((function[key] for key in ("arguments", "parameters", "args") if function.get(key)), {})
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict) or _depth(arguments) > _DEEPEST:
        raise ValueError(f"The arguments must be a JSON object, at most {_DEEPEST} levels deep")
    result = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    result |= {"id": str(call["id"])} if call.get("id") else {}
    json.dumps(result, ensure_ascii=False).encode()  # JSON can escape half a surrogate pair; no tokenizer takes it.
    return result


def _depth(value: Any) -> int:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return max((1 + _depth(item) for item in items), default=0)
