"""OpenAI's chat completions: ``POST /v1/chat/completions``."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, Field
from pydantic_core import to_json

from rlkit.chat import Message
from rlkit.episodes.endpoint.chat import Chat, image_part, tool, tool_call
from rlkit.episodes.endpoint.wire import Body, Json, Text, arguments_text, new_id, said

if TYPE_CHECKING:
    from rlkit.episodes.agents.handle import Completion, Reply


class Function(BaseModel):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None

    def standard(self) -> Json:
        return tool(self.name, self.description, self.parameters)


class _Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class _AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[_Tool] = Field(min_length=1)


class _ToolSubset(BaseModel):
    allowed_tools: _AllowedTools


class _Url(BaseModel):
    url: str


class _Image(BaseModel):
    type: Literal["image_url"]
    image_url: _Url | str

    def standard(self) -> Json:
        return image_part(self.image_url if isinstance(self.image_url, str) else self.image_url.url)


class _Called(BaseModel):
    name: str
    arguments: str | Json = ""


class _Call(BaseModel):
    id: str = ""
    function: _Called


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[Text | _Image, Field(discriminator="type")]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    # Declared so that they are refused, and not dropped.
    audio: None = None
    images: None = None
    function_call: None = None

    def standard(self) -> Message:
        content = [part.standard() for part in self.content] if isinstance(self.content, list) else self.content or ""
        message: Message = {"role": self.role, "content": content}
        if self.role == "tool":
            message["tool_call_id"] = self.tool_call_id
        if self.name:
            message["name"] = self.name
        if thought := self.reasoning_content or self.reasoning:
            message["reasoning_content"] = thought
        if self.tool_calls:
            message["tool_calls"] = [tool_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls]
        return message


class JsonSchema(BaseModel):
    definition: Json | None = Field(None, alias="schema")


class _Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatCompletions(Body):
    messages: list[_Message]
    tools: list[_Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | _Tool | _ToolSubset | None = None
    parallel_tool_calls: bool | None = None
    response_format: _Format | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: str | list[str] | None = None
    n: int | None = Field(None, ge=1, le=128)
    stream_options: _StreamOptions | None = None
    modalities: list[Literal["text"]] | None = None

    def chat(self, stored: Json) -> Chat:
        chat = Chat(
            [message.standard() for message in self.messages],
            [each.function.standard() for each in self.tools or ()],
            self.max_completion_tokens or self.max_tokens,
            [self.stop] if isinstance(self.stop, str) else self.stop or (),
            self.n or 1,
        )
        match self.tool_choice:
            case _Tool(function=function):
                chat.choose_tools("named", [function.name])
            case _ToolSubset(allowed_tools=allowed):
                chat.choose_tools(allowed.mode, [each.function.name for each in allowed.tools])
            case str(mode):
                chat.choose_tools(mode)
        if (form := self.response_format) and form.type != "text":
            chat.ask_for_json(form.json_schema.definition if form.json_schema else None)
        return chat

    def answer(self, completion: Completion, stored: Json) -> Json:
        read, written = completion.prompt_tokens, sum(reply.tokens for reply in completion.replies)
        return {
            "id": new_id("chatcmpl-"),
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self.model,
            "choices": [self._choice(index, reply) for index, reply in enumerate(completion.replies)],
            "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
        }

    def _choice(self, index: int, reply: Reply) -> Json:
        thought, text, calls = said(reply, self.parallel_tool_calls)
        message: Message = {"role": "assistant", "content": (text or None) if calls else text}
        if thought:
            message["reasoning_content"] = thought
        if calls:
            message["tool_calls"] = [tool_call(c["id"], c["function"]["name"], arguments_text(c)) for c in calls]
        return {"index": index, "message": message, "logprobs": None, "finish_reason": reply.finish_reason}

    def events(self, answer: Json) -> Iterator[bytes]:
        def chunk(*choices: Json, usage: Any = None) -> bytes:
            return b"data: %b\n\n" % to_json(
                answer | {"object": "chat.completion.chunk", "choices": choices, "usage": usage}
            )

        for choice in answer["choices"]:
            fields, place = dict(choice["message"]), {"index": choice["index"], "finish_reason": None}
            deltas = [{key: fields[key]} for key in ("role", "reasoning_content", "content") if fields.get(key)]
            deltas[0] |= {"content": "" if fields["content"] is not None else None}
            deltas += [{"tool_calls": [call | {"index": i}]} for i, call in enumerate(fields.get("tool_calls", ()))]
            for delta in deltas:
                yield chunk(place | {"delta": delta})
            yield chunk(place | {"delta": {}, "finish_reason": choice["finish_reason"]})
        if self.stream_options and self.stream_options.include_usage:
            yield chunk(usage=answer["usage"])
        yield b"data: [DONE]\n\n"
