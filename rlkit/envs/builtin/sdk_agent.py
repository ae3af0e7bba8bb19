"""An ordinary agent on the OpenAI SDK, for the ``calculator`` task. It imports nothing of rlkit."""

from __future__ import annotations

import json
from typing import Any

import openai

_NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS: Any = [
    {"type": "function", "function": {"name": "multiply", "description": "Multiply a by b.", "parameters": _NUMBERS}}
]


def multiply(arguments: str) -> str:
    match json.loads(arguments):
        case {"a": int(a), "b": int(b)}:
            return str(a * b)
    return "Error: give the integers a and b."


def example(question: str, a: int, b: int) -> Any:
    function = {"name": "multiply", "arguments": json.dumps({"a": a, "b": b})}
    return [
        {"role": "user", "content": question.format(a, b)},
        {"role": "assistant", "tool_calls": [{"id": f"example{a}", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": f"example{a}", "content": str(a * b)},
        {"role": "assistant", "content": str(a * b)},
    ]


def solve(task: Any, endpoint: Any) -> None:
    """Run the model's tool calls until it answers. The task's reward function scores that answer."""
    messages = example("What is {} times {}?", 12, 34) + example("Multiply {} by {}.", 567, 89) + task.prompt
    with openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        while True:
            reply: Any = client.chat.completions.create(model=endpoint.model, messages=messages, tools=TOOLS)
            messages.append(message := reply.choices[0].message)
            if not message.tool_calls:
                return
            for call in message.tool_calls:
                messages.append({"role": "tool", "tool_call_id": call.id, "content": multiply(call.function.arguments)})
