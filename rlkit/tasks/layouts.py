"""The layouts of ShareGPT and Alpaca, and the columns that stand beside a prompt, as chat messages."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rlkit.errors import InputError
from rlkit.tasks.columns import COMPLETION_COLUMNS, CONVERSATION_COLUMNS, SYSTEM_COLUMNS, folded
from rlkit.tasks.literals import parsed
from rlkit.tasks.messages import Message

_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}


def is_sharegpt(turn: Any) -> bool:
    return isinstance(turn, dict) and "from" in turn and "value" in turn and "role" not in turn


def is_conversation(value: Any) -> bool:
    """Whether this is a list of messages, in OpenAI's form or ShareGPT's."""
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(turn, dict) and ("role" in turn or is_sharegpt(turn)) for turn in value)
    )


def standard(value: Any) -> Any:
    """A conversation as ``role`` and ``content`` messages. Anything else comes back as it is."""
    if isinstance(value, str):
        return value
    value = parsed(value)
    if isinstance(value, list) and value and is_sharegpt(value[0]):
        return [_from_sharegpt(turn) if is_sharegpt(turn) else turn for turn in value]
    return value


def _from_sharegpt(turn: dict[str, Any]) -> Message:
    speaker = folded(turn["from"])
    message = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": turn["value"]}
    if speaker == "function_call":
        calls = parsed(turn["value"])
        calls = calls if isinstance(calls, list) else [calls]
        if not all(isinstance(call, dict) and "name" in call for call in calls):
            raise InputError(f'a function_call is not {{"name": ..., "arguments": {{...}}}}: {turn["value"]!r:.80}.')
        functions = [{"name": call["name"], "arguments": parsed(call.get("arguments") or {})} for call in calls]
        message |= {"content": "", "tool_calls": [{"type": "function", "function": f} for f in functions]}
    return message | {key: value for key, value in turn.items() if key not in ("from", "value")}


def split_last_reply(value: Any) -> tuple[Any, Any]:
    """A stored conversation as a prompt, and the text of the assistant message that it ends on, if it does."""
    messages = standard(parsed(value))
    if is_conversation(messages) and messages[-1].get("role") == "assistant":
        return messages[:-1], messages[-1].get("content")
    return messages, None


def alpaca_prompt(instruction: Any, extra: Any, history: Any) -> Any:
    """The instruction, a blank line and the input; after the earlier [question, reply] pairs, if there are any."""
    if not isinstance(instruction, str):
        return instruction
    if isinstance(extra, list | dict):
        raise InputError(f"the instruction's input must be text, not {extra!r:.80}.")
    text = "\n\n".join(str(part) for part in (instruction, extra) if part is not None and str(part).strip())
    if not (history := parsed(history)):
        return text
    if not isinstance(history, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise InputError(f'"history" must be a list of [question, reply] pairs, not {history!r:.80}.')
    turns = [*(turn for pair in history for turn in pair), text]
    return [{"role": "assistant" if i % 2 else "user", "content": turn} for i, turn in enumerate(turns)]


def system_text(value: Any, prompt: Any) -> str | None:
    """A ``system`` cell, which must not contradict the prompt's own system message."""
    if value is not None and not isinstance(value, str):
        raise InputError(f"the system prompt must be text, not {value!r:.80}.")
    if not value or not value.strip():
        return None
    if is_conversation(prompt) and prompt[0].get("role") == "system" and prompt[0].get("content") != value:
        raise InputError("the system column differs from the conversation's own system message.")
    return value


def tool_schemas(value: Any) -> list[dict[str, Any]] | None:
    """A ``tools`` cell as chat templates take it. It may be JSON text, and a schema may be a bare function."""
    if not (tools := parsed(value)):
        return None
    tools = [parsed(tool) for tool in tools] if isinstance(tools, list | tuple) else [None]
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise InputError(f'"tools" must be a list of JSON schemas, not {value!r:.80}.')
    is_bare = lambda tool: "name" in tool and not {"function", "type"} & tool.keys()  # noqa: E731
    return [{"type": "function", "function": dict(tool)} if is_bare(tool) else dict(tool) for tool in tools]


def trl_columns(row: Mapping[str, Any]) -> dict[str, Any]:
    """A task's row with TRL's names and forms for ``messages``, ``completion``, ``chosen`` and ``rejected``.

    Names are in lower case, and empty columns are left out.
    """
    row = {folded(name): value for name, value in row.items() if value is not None}
    if name := next((name for name in CONVERSATION_COLUMNS if name in row), None):
        row["messages"] = standard(parsed(row.pop(name)))
        for column in SYSTEM_COLUMNS:
            system_text(row.get(column), row["messages"])
    elif name := next((name for name in COMPLETION_COLUMNS if name in row), None):
        row["completion"] = standard(row.pop(name))
    context = row.get("messages")
    asks = is_conversation(context) and row["messages"][-1].get("role") != "assistant"
    for name in {"chosen", "rejected"} & row.keys():
        reply = row[name] = standard([row[name]] if is_conversation([row[name]]) else row[name])
        reply = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
        if asks and is_conversation(reply) and reply[0].get("role") == "assistant":
            row[name] = row["messages"] + reply
    return row
