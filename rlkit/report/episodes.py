"""A logged episode, whatever its record holds, in the one shape that the page's script expects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rlkit.report.logs import Record, as_text, number_or_none

_TRAINING = ("reward", "advantage", "group_size", "group_mean", "group_min", "group_max")


def read_episode(record: Record, hide: Callable[[Any], Any]) -> Record:
    """``scores`` has one entry for each role, or one for the episode. ``hide`` removes secrets."""
    turns = read_messages(record.get("turns") or record.get("completion"), "assistant")
    roles = _of(dict, record.get("roles")) or {"": record}
    tokens = [as_text(token) for token in _of(list, record.get("tokens"))]
    log_probs = [number_or_none(value) for value in _of(list, record.get("log_probs"))]
    columns = _of(dict, record.get("columns")).items()
    shown = [name for message in read_messages(record.get("prompt"), "") for name in message["pictures"]]
    logged = _of(list, record.get("calls"))
    calls, start = [], 0
    for call in (_of(dict, call) for call in logged or [{"listed": len(tokens)}] * bool(tokens)):
        stop = start + _count(call.get("listed"))
        calls.append(_call(call, tokens[start:stop], log_probs[start:stop], hide))
        start = stop
    # A record without calls lists only what was sampled, which stands for its messages only if it spells them.
    spelt = len(turns) == 1 and not turns[0]["extras"] and "".join(tokens).startswith(turns[0]["text"])
    return {
        "reward": number_or_none(record.get("reward")),
        "scores": [_score(role, _of(dict, part)) for role, part in roles.items()],
        "columns": [[name, as_text(value)] for name, value in columns if value not in (shown, *shown) or not value],
        "stop_reason": as_text(record.get("stop_reason") or ""),
        "turns": turns,
        "calls": calls,
        "num_calls": max(_count(record.get("num_calls")), len(calls)),
        "complete": bool(logged or (calls and spelt)),
    }


def read_messages(value: Any, role: str) -> list[Record]:
    """Each has a ``role``, a ``text``, and ``extras``: a label and a text for each tool call or other field."""
    messages = []
    for item in value if isinstance(value, list) else [value]:
        message = item if isinstance(item, dict) else {"content": item}
        extras = [
            [label, as_text(message[key])]
            for key, label in (("reasoning_content", "reasoning"), ("tool_call_error", "malformed call"))
            if message.get(key)
        ]
        for call in _of(list, message.get("tool_calls")):
            function = _of(dict, _of(dict, call).get("function", call))
            extras.append(["call", f"{as_text(function.get('name'))}({as_text(function.get('arguments', ''))})"])
        speaker = " ".join(as_text(part) for part in (message.get("role", role), message.get("name")) if part)
        content = message.get("content")
        parts = [_part(part) for part in (content if isinstance(content, list) else [content])]
        text, pictures = "".join(text for text, _ in parts), [name for _, name in parts if name]
        messages.append({"role": speaker, "text": text, "extras": extras, "pictures": pictures})
    return messages


def _part(part: Any) -> tuple[str, str]:
    """The text of a part of a message, or the name of its thumbnail."""
    if isinstance(part, dict) and isinstance(part.get("image"), str):
        return "", part["image"]
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        return part["text"], ""
    return "" if part is None else as_text(part), ""


def _score(role: str, part: Record) -> Record:
    training = _of(dict, part.get("training"))
    known = {name: number_or_none(training.get(name)) for name in _TRAINING} if training else None
    rewards = [[name, number_or_none(value)] for name, value in _of(dict, part.get("rewards")).items()]
    return {"role": role, "reward": number_or_none(part.get("reward")), "rewards": rewards, "training": known}


def _call(call: Record, tokens: list[str], log_probs: list[float | None], hide: Callable[[Any], Any]) -> Record:
    output = as_text(call.get("output") or "")
    if hide(whole := "".join(tokens) + output) != whole:  # No single token holds the secret.
        tokens, log_probs, output = [], [], whole
    counts = ("turn", "parent", "base", "shared", "input_length", "output_length")
    return {name: _count(call.get(name)) for name in counts} | {
        "role": as_text(call.get("role") or ""),
        "trained": call.get("trained") is not False,
        "lost": call.get("lost") is True,
        "input": as_text(call.get("input") or ""),
        "pictures": [as_text(name) for name in _of(list, call.get("pictures"))],
        "tokens": tokens,
        "log_probs": log_probs,
        "output": output,
    }


def _count(value: Any) -> int:
    return max(0, int(number_or_none(value) or 0))


def _of(kind: type, value: Any) -> Any:
    return value if isinstance(value, kind) else kind()
