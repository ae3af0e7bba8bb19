"""What a request asks of the model, whichever format it came in."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rlkit.chat import Message
from rlkit.errors import InputError
from rlkit.pictures import Picture


@dataclass
class Chat:
    """The arguments of ``Endpoint.submit``.

    Attributes:
        force: Names of tools, one of which the reply must call.
    """

    messages: list[Message]
    tools: list[dict[str, Any]]
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    n: int = 1
    force: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.messages:
            raise InputError("The request has no messages.")
        self.messages = _results_in_order(self.messages)

    def choose_tools(self, mode: str, names: Sequence[str] = ()) -> None:
        """Apply a ``tool_choice``: ``none``, ``auto``, ``required``, or ``named``, which still shows all the tools."""
        listed = [each["function"]["name"] for each in self.tools]
        if unknown := [name for name in names if name not in listed]:
            raise InputError(f"tool_choice names {unknown[0]!r:.80}, which is not in tools.")
        if mode == "none" or (names and mode != "named"):
            self.tools = [each for each in self.tools if each["function"]["name"] in names]
        if mode in ("required", "named"):
            if not listed:
                raise InputError("tool_choice requires a call, but the request has no tools.")
            self.force = list(names or listed)

    def ask_for_json(self, schema: dict[str, Any] | None) -> None:
        """Say so in the system message. Constrained decoding would sample from another policy than the one trained."""
        text = "Give your final answer as one JSON object and nothing else."
        if schema is not None:
            text += f" It must fit this JSON schema: {json.dumps(schema, ensure_ascii=False)}"
        first, *rest = self.messages
        if first["role"] in ("system", "developer"):
            self.messages = [first | {"content": [*as_parts(first["content"]), text_part(f"\n\n{text}")]}, *rest]
        else:
            self.messages = [{"role": "system", "content": text}, first, *rest]


def tool(name: str, description: str | None, parameters: dict[str, Any] | None) -> dict[str, Any]:
    """A schema with all the keys that chat templates read."""
    parameters = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": parameters}}


def tool_call(id: str, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def image_part(url: str) -> dict[str, Any]:
    """From a data URL. Any other is refused: no request has a file opened or a URL fetched."""
    return Picture.of(url).part()


def as_parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [text_part(content)] if isinstance(content, str) else content


def _results_in_order(messages: list[Message]) -> list[Message]:
    """Most templates show no ids, so each result gets its call's name and place. Parallel tools end in any order."""
    ordered: list[Message] = []
    calls: dict[str, tuple[int, str]] = {}
    start = 0
    for message in messages:
        if message["role"] != "tool":
            ordered.append(message)
            calls = {c["id"]: (i, c["function"]["name"]) for i, c in enumerate(message.get("tool_calls", ()))}
            start = len(ordered)
        elif (call := calls.get(message["tool_call_id"])) is None:
            ordered.append(message)
        else:
            ordered.append(message | {"name": call[1]})
            ordered[start:] = sorted(ordered[start:], key=lambda m: calls.get(m["tool_call_id"], (len(calls), "")))
    return ordered
