"""Anthropic's messages: ``POST /v1/messages``."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BaseModel, Field
from pydantic_core import to_json

from rlkit.chat import Message
from rlkit.episodes.endpoint.chat import Chat, as_parts, image_part, text_part, tool, tool_call
from rlkit.episodes.endpoint.wire import BOOKKEEPING, SAMPLING, Body, Failure, Json, Text, event, new_id, said

if TYPE_CHECKING:
    from rlkit.episodes.agents.handle import Completion

_ERRORS = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class _Base64(BaseModel):
    type: Literal["base64"]
    media_type: str
    data: str


class _Image(BaseModel):
    type: Literal["image"]
    source: _Base64

    def standard(self) -> Json:
        return image_part(f"data:{self.source.media_type};base64,{self.source.data}")


class _Thinking(BaseModel):
    type: Literal["thinking"]
    thinking: str


class _Call(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _Result(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[Text | _Image, Field(discriminator="type")]] = ""
    is_error: bool | None = None

    def standard(self) -> Message:
        content = self.content if isinstance(self.content, str) else [part.standard() for part in self.content]
        if self.is_error:  # No template has a place for the flag.
            content = [text_part("Error: "), *as_parts(content)]
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


class _Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | list[Annotated[Text | _Image | _Thinking | _Call | _Result, Field(discriminator="type")]]

    def standard(self) -> list[Message]:
        """Each tool result is a message of its own."""
        if isinstance(blocks := self.content, str):
            return [{"role": self.role, "content": blocks}]
        results = [block.standard() for block in blocks if isinstance(block, _Result)]
        message: Message = {
            "role": self.role,
            "content": [b.standard() for b in blocks if isinstance(b, Text | _Image)],
        }
        if thought := "".join(block.thinking for block in blocks if isinstance(block, _Thinking)):
            message["reasoning_content"] = thought
        if calls := [tool_call(block.id, block.name, block.input) for block in blocks if isinstance(block, _Call)]:
            message["tool_calls"] = calls
        return results if results and len(results) == len(blocks) else [*results, message]


class _Tool(BaseModel):
    type: Literal["custom"] | None = None
    name: str = Field(min_length=1)
    description: str | None = None
    input_schema: Json


class _ToolChoice(BaseModel):
    type: Literal["none", "auto", "any", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _ThinkingOptions(BaseModel):
    type: str


class _Format(BaseModel):
    definition: Json = Field(alias="schema")


class _OutputOptions(BaseModel):
    format: _Format | None = None


class Messages(Body):
    without_effect = SAMPLING | BOOKKEEPING | {"cache_control", "context_management", "inference_geo", "speed"}
    keep_alive = event("ping")

    messages: list[_Message]
    system: str | list[Text] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingOptions | None = None
    output_config: _OutputOptions | None = None
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: list[str] | None = None

    def chat(self, stored: Json) -> Chat:
        system = "\n\n".join(block.text for block in self.system) if isinstance(self.system, list) else self.system
        messages = [{"role": "system", "content": system}] if system else []
        messages += [each for message in self.messages for each in message.standard()]
        tools = [tool(each.name, each.description, each.input_schema) for each in self.tools or ()]
        chat, choice = Chat(messages, tools, self.max_tokens, self.stop_sequences or ()), self.tool_choice
        if choice.type == "tool":
            chat.choose_tools("named", [choice.name])
        else:
            chat.choose_tools("required" if choice.type == "any" else choice.type)
        if self.output_config and self.output_config.format:
            chat.ask_for_json(self.output_config.format.definition)
        return chat

    def answer(self, completion: Completion, stored: Json) -> Json:
        (reply,) = completion.replies
        thought, text, calls = said(reply, not self.tool_choice.disable_parallel_tool_use)
        content: list[Json] = []
        if thought and self.thinking and self.thinking.type != "disabled":  # Or the client expects text first.
            content.append({"type": "thinking", "thinking": thought, "signature": "unsigned"})
        if text or not calls:
            content.append(text_part(text))
        for call in calls:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            content.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        stop = None if calls else reply.stop
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": "stop_sequence" if stop else _STOP_REASONS[reply.finish_reason],
            "stop_sequence": stop,
            "usage": {"input_tokens": completion.prompt_tokens, "output_tokens": reply.tokens},
        }

    def events(self, answer: Json) -> Iterator[bytes]:
        ending, usage = {key: answer[key] for key in ("stop_reason", "stop_sequence")}, answer["usage"]
        begun: Json = answer | dict.fromkeys(ending) | {"content": [], "usage": usage | {"output_tokens": 0}}
        yield event("message_start", message=begun)
        for index, block in enumerate(answer["content"]):
            if block["type"] == "tool_use":
                empty: Json = {"input": {}}
                deltas = [{"type": "input_json_delta", "partial_json": to_json(block["input"]).decode()}]
            else:
                empty = {key: "" for key in block if key != "type"}
                deltas = [{"type": f"{key}_delta", key: block[key]} for key in empty]
            yield event("content_block_start", index=index, content_block=block | empty)
            for delta in deltas:
                yield event("content_block_delta", index=index, delta=delta)
            yield event("content_block_stop", index=index)
        yield event("message_delta", delta=ending, usage=usage)
        yield event("message_stop")

    @classmethod
    def error(cls, failure: Failure) -> Json:
        message = failure.message
        if failure.context:
            message = "prompt is too long: {} tokens > {} maximum".format(*failure.context)
        kind = _ERRORS.get(failure.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    @classmethod
    def error_event(cls, failure: Failure) -> bytes:
        return event("error", error=cls.error(failure)["error"])
