"""Tools in a model's own words: how they are shown to it, and how its calls are read."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from rlkit.envs.env import Message
from rlkit.envs.tools.tool_env import MALFORMED

CALL_TAGS = _OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_BARE_CALL = re.compile(r'\s*\{\s*"(?:name|type)"\s*:.*"(?:parameters|arguments)"\s*:', re.DOTALL)
_SHAPE = '{"name": ..., "arguments": {...}}'
_PROBE = "rlkit_probe"
_USER = {"role": "user", "content": "Hello"}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": _PROBE, "description": "A tool.", "parameters": {"type": "object", "properties": {}}},
}


class ToolFormat:
    """Translates between an env's messages and one tokenizer's template.

    Attributes:
        native: Whether the template renders ``tools=``. If not, they are described in the system prompt.
        has_parser: Whether the tokenizer reads calls itself. If not, they are read as JSON.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.native = _PROBE in self._try_render([_USER], tools=[_PROBE_TOOL])
        self.has_parser = self.native and getattr(tokenizer, "response_template", None) is not None
        self._has_system_role = _PROBE in self._try_render([{"role": "system", "content": _PROBE}, _USER])
        after_text = [_USER, {"role": "assistant", "content": "Hi"}, {"role": "tool", "name": "f", "content": _PROBE}]
        self._shows_any_result = self.native and _PROBE in self._try_render(after_text)

    def present(
        self, messages: Sequence[Message], tools: Sequence[dict[str, Any]]
    ) -> tuple[list[Message], dict[str, Any]]:
        """The messages and keyword arguments for ``apply_chat_template``. ``messages`` is left as it is."""
        shown: list[Message] = []
        template_saw_calls = in_results = False
        for message in messages:
            is_result = message["role"] == "tool" and not (template_saw_calls or self._shows_any_result)
            if message["role"] == "assistant":
                if message.get("tool_calls") and not self.native:
                    message = {"role": "assistant", "content": _as_text(message)}
                template_saw_calls = bool(message.get("tool_calls"))
            elif is_result:
                # Results share one user turn, because many templates insist that roles alternate.
                earlier = shown.pop()["content"] + "\n" if in_results else ""
                content = f"{earlier}<tool_response>\n{message['content']}\n</tool_response>"
                message = {"role": "user", "content": content}
            in_results = is_result
            shown.append(message)
        if self.native:
            return shown, {"tools": list(tools)}
        return self._describe(shown, tools), {}

    def parse(self, completion_ids: Sequence[int], text: str, prompt_ids: Sequence[int]) -> Message:
        """The assistant's message. Never raises: a call that cannot be read is noted under ``MALFORMED``.

        Args:
            completion_ids: The sampled turn, with its stop token.
            text: The same as text, with no special tokens but the tags of reasoning and of calls.
            prompt_ids: What the model read before it.
        """
        try:
            return self._parse_by_template(completion_ids, prompt_ids) if self.has_parser else _parse_json(text)
        except Exception as error:  # A response template's parsers raise whatever their libraries do.
            return {"role": "assistant", "content": text, MALFORMED: str(error).partition("\n")[0]}

    def _parse_by_template(self, completion_ids: Sequence[int], prompt_ids: Sequence[int]) -> Message:
        parsed: Message = {"role": "assistant", "content": ""}
        if completion_ids:
            parsed |= self.tokenizer.parse_response(list(completion_ids), prefix=list(prompt_ids))
        if calls := parsed.pop("tool_calls", None):
            calls = calls if isinstance(calls, list) else [calls]
            parsed["tool_calls"] = [{**call, **_call(call.get("function", call))} for call in calls]
            # What the template refuses (several calls at once, say) must fail here, not on the next turn.
            self.tokenizer.apply_chat_template([_USER, parsed], tokenize=False)
        return parsed

    def _describe(self, messages: list[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
        schemas = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
        text = f"Tools:\n{schemas}\nTo call one, write {_OPEN}{_SHAPE}{_CLOSE}"
        if messages[0]["role"] == "system":
            text, messages = f"{messages[0]['content']}\n\n{text}", messages[1:]
        if self._has_system_role:
            return [{"role": "system", "content": text}, *messages]
        return [{**messages[0], "content": f"{text}\n\n{messages[0]['content']}"}, *messages[1:]]

    def _try_render(self, messages: Sequence[Message], **kwargs: Any) -> str:
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **kwargs)
        except Exception:  # Templates refuse what they do not support by raising.
            return ""


def _as_text(message: Message) -> str:
    calls = [json.dumps(_call(call["function"])["function"], ensure_ascii=False) for call in message["tool_calls"]]
    return "\n".join(filter(None, [message.get("content"), *(f"{_OPEN}{call}{_CLOSE}" for call in calls)]))


def _parse_json(text: str) -> Message:
    """Read Hermes-style tagged calls, or Llama 3's bare one. A call inside reasoning is only a thought."""
    thought, end, said = text.rpartition("</think>")
    calls = []
    if said.lstrip().startswith("<think>"):
        return {"role": "assistant", "content": text}
    if _OPEN in said:
        prose = ""
        while _OPEN in said:
            before, _, rest = said.partition(_OPEN)
            # Decoding from the front, rather than cutting at the closing tag, lets arguments contain the tags.
            rest = rest.lstrip()
            function, length = json.JSONDecoder(strict=False).raw_decode(rest)
            rest = rest[length:].lstrip()
            if not rest.startswith(_CLOSE):
                raise ValueError(f"Expecting {_CLOSE} after the JSON object")
            calls.append(_call(function))
            prose, said = prose + before, rest.removeprefix(_CLOSE)
        said = prose + said
    elif _BARE_CALL.match(said):
        calls, said = [_call(json.loads(said, strict=False))], ""
    if not calls:
        return {"role": "assistant", "content": text}
    return {"role": "assistant", "content": (thought + end + said).strip(), "tool_calls": calls}


def _call(function: Any) -> dict[str, Any]:
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"Expecting {_SHAPE}")
    arguments = function.get("arguments", function.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("The arguments must be a JSON object")
    function = {"name": function["name"], "arguments": arguments}
    json.dumps(function, ensure_ascii=False).encode()  # JSON can escape half a surrogate pair; no tokenizer takes it.
    return {"type": "function", "function": function}
