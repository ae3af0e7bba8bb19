"""Which prompts and messages a tokenizer and its chat template can take."""

from __future__ import annotations

import re
from typing import Any

Message = dict[str, Any]
"""A chat message as ``transformers`` takes it: ``role``, ``content``, and perhaps ``tool_calls``."""

Prompt = str | list[Message]

_ROLE = re.compile("[a-z0-9_-]+")
_SURROGATE = re.compile("[\ud800-\udfff]")


def prompt_fault(prompt: Any) -> str | None:
    """What is wrong with a prompt, if anything."""
    if isinstance(prompt, str):
        if not prompt.isascii() and _SURROGATE.search(prompt):
            return "holds half of a surrogate pair, which no tokenizer reads"
        return None if prompt.strip() else "is empty"
    if not isinstance(prompt, list) or not prompt:
        return "is missing" if prompt is None else f"must be text or a list of messages, not {prompt!r:.80}"
    for message in prompt:
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            return f'has a message without a "role": {message!r:.80}'
        if not _ROLE.fullmatch(message["role"]):
            # Many chat templates drop a message whose role they do not know, without a word.
            return f'has the role {message["role"]!r:.40}; roles are in plain lower case, such as "user"'
        content = message.get("content")
        if not isinstance(content, str | list) and not (content is None and message.get("tool_calls")):
            return f'has a message without text as its "content": {message!r:.80}'
        if isinstance(content, str) and content.strip() and (fault := prompt_fault(content)):
            return fault
    return None
