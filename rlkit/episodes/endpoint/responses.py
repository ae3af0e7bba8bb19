"""OpenAI's Responses: ``POST /v1/responses``."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, Discriminator, Field, PrivateAttr, Tag, TypeAdapter

from rlkit.chat import Message
from rlkit.episodes.endpoint.chat import Chat, as_parts, image_part, text_part, tool_call
from rlkit.episodes.endpoint.chat_completions import Function, JsonSchema
from rlkit.episodes.endpoint.wire import Body, Failure, Json, arguments_text, event, new_id, said

if TYPE_CHECKING:
    from rlkit.episodes.agents.handle import Completion


class _Text(BaseModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text"]
    text: str


class _Image(BaseModel):
    type: Literal["input_image"]
    image_url: str


_Content = str | list[Annotated[_Text | _Image, Field(discriminator="type")]]


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Reasoning(BaseModel):
    content: list[_Text] | None = None


class _Call(BaseModel):
    call_id: str
    name: str
    arguments: str


class _Result(BaseModel):
    call_id: str
    output: _Content


class _Reference(BaseModel):
    id: str


def _kind(item: Any) -> Any:
    return (item.get("type") or ("message" if "role" in item else "item_reference")) if isinstance(item, dict) else None


_Item = Annotated[
    Annotated[_Message, Tag("message")]
    | Annotated[_Reasoning, Tag("reasoning")]
    | Annotated[_Call, Tag("function_call")]
    | Annotated[_Result, Tag("function_call_output")]
    | Annotated[_Reference, Tag("item_reference")],
    Discriminator(_kind),
]
_ITEMS: TypeAdapter[list[Any]] = TypeAdapter(list[_Item])


class _Tool(Function):
    type: Literal["function"]


class _ToolSubset(BaseModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[_Tool] = Field(min_length=1)


class _Format(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]


class _TextOptions(BaseModel):
    format: _Format | None = None


class Responses(Body):
    """``stored`` has, under the id of each response, the items up to its end, and under each item's id that item."""

    input: str | list[_Item] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | _Tool | _ToolSubset | None = None
    parallel_tool_calls: bool | None = None
    text: _TextOptions | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    truncation: Literal["disabled"] | None = None
    include: list[Literal["reasoning.encrypted_content"]] | None = None  # The reasoning comes as text.
    _items: list[Any] = PrivateAttr()

    def chat(self, stored: Json) -> Chat:
        self._items = list(_recall(stored, self.previous_response_id)) if self.previous_response_id else []
        for item in [_Message(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            self._items += _recall(stored, item.id) if isinstance(item, _Reference) else [item]
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        tools = [each.standard() for each in self.tools or ()]
        chat = Chat([*system, *_messages(self._items)], tools, self.max_output_tokens)
        match self.tool_choice:
            case _Tool(name=name):
                chat.choose_tools("named", [name])
            case _ToolSubset(mode=mode, tools=allowed):
                chat.choose_tools(mode, [each.name for each in allowed])
            case str(mode):
                chat.choose_tools(mode)
        if self.text and self.text.format and self.text.format.type != "text":
            chat.ask_for_json(self.text.format.definition)
        return chat

    def answer(self, completion: Completion, stored: Json) -> Json:
        (reply,), read = completion.replies, completion.prompt_tokens
        thought, text, calls = said(reply, self.parallel_tool_calls)
        cut = reply.finish_reason == "length"
        status = "incomplete" if cut else "completed"
        output: list[Json] = []
        if thought:
            content = [{"type": "reasoning_text", "text": thought}]
            output.append({"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": content})
        if text or not calls:
            message = {"role": "assistant", "content": [{"type": "output_text", "text": text, "annotations": []}]}
            output.append({"id": new_id("msg_"), "type": "message", "status": status, **message})
        for call in calls:
            fields = {"call_id": call["id"], "name": call["function"]["name"], "arguments": arguments_text(call)}
            output.append({"id": new_id("fc_"), "type": "function_call", "status": "completed", **fields})
        response_id, items = new_id("resp_"), _ITEMS.validate_python(output)
        stored[response_id] = self._items + items
        stored.update((each["id"], [item]) for each, item in zip(output, items, strict=True))
        echoed = self.model_dump(include={"model", "instructions", "previous_response_id", "tools", "tool_choice"})
        return echoed | {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": output,
            "tools": echoed["tools"] or [],
            "tool_choice": echoed["tool_choice"] or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": reply.tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": read + reply.tokens,
            },
        }

    def events(self, answer: Json) -> Iterator[bytes]:
        begun: Json = answer | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        events = itertools.chain(
            [("created", {"response": begun}), ("in_progress", {"response": begun})],
            *itertools.starmap(_item_events, enumerate(answer["output"])),
            [(answer["status"], {"response": answer})],
        )
        return (event(f"response.{kind}", sequence_number=i, **fields) for i, (kind, fields) in enumerate(events))

    @classmethod
    def error_event(cls, failure: Failure) -> bytes:
        error = cls.error(failure)["error"]  # The SDK raises on the key "error"; other clients read the flat fields.
        return event("error", sequence_number=0, code=error["code"], message=error["message"], param=None, error=error)


def _item_events(index: int, item: Json) -> Iterator[tuple[str, Json]]:
    place = {"output_index": index, "item_id": item["id"]}
    empty: Json = {"arguments": ""} if "arguments" in item else {"content": []}
    yield "output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}
    if "arguments" in item:
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"name": item["name"], "arguments": item["arguments"]}
    else:
        (part,), place = item["content"], place | {"content_index": 0}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"output_index": index, "item": item}


def _recall(stored: Json, id: str) -> list[Any]:
    if id not in stored:
        raise Failure(400, "previous_response_not_found", f"This episode has no response or item {id!r:.80}.")
    return stored[id]


def _messages(items: Iterable[Any]) -> list[Message]:
    """The items of one turn, which are its reasoning, its text and its calls, become one message."""
    messages: list[Message] = []
    for item in items:
        if isinstance(item, _Result):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)})
            continue
        if isinstance(item, _Message) and item.role != "assistant":
            messages.append({"role": item.role, "content": _content(item.content)})
            continue
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        turn = messages[-1]
        if isinstance(item, _Message):
            turn["content"] += as_parts(_content(item.content))
        elif isinstance(item, _Call):
            turn.setdefault("tool_calls", []).append(tool_call(item.call_id, item.name, item.arguments))
        elif item.content:
            turn["reasoning_content"] = "".join(part.text for part in item.content)
    return messages


def _content(content: _Content) -> str | list[Json]:
    if isinstance(content, str):
        return content
    return [text_part(part.text) if isinstance(part, _Text) else image_part(part.image_url) for part in content]
