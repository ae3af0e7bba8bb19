"""OpenEnv's servers."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable
from typing import Any

from rlkit import background
from rlkit.chat import MALFORMED, as_messages
from rlkit.envs.adapters.openenv_session import OpenEnvSession, Refused
from rlkit.envs.adapters.seeds import seed_of
from rlkit.envs.env import Step
from rlkit.errors import InputError
from rlkit.rewards.text import reply
from rlkit.tasks.messages import Message
from rlkit.tasks.task import Task

_ACT = "act"


def as_text(observation: dict[str, Any]) -> str:
    """Its fields as JSON, or its one text. ``metadata`` is left out, since it may give the answer away."""
    fields = {key: value for key, value in observation.items() if key != "metadata"}
    texts = [value for value in fields.values() if isinstance(value, str)]
    return "".join(texts) if len(fields) == len(texts) < 2 else json.dumps(fields, ensure_ascii=False)


class OpenEnv:
    """One episode on a running OpenEnv server. Its ``reset`` gets the task's seed and the row's columns.

    An MCP env's tools are the model's. Where an action needs one text or number, the model's reply is that. Any other
    action is the arguments of the tool ``act``. With tools, a reply without a call ends the episode.

    Args:
        url: The server's, such as ``http://127.0.0.1:8000``.
        instructions: Put before the first observation, and after the task's prompt, if any.
        describe: Turns an observation into text.
        invalid_reward: For an action that the server refuses. The model reads why, and tries again.
    """

    def __init__(
        self,
        url: str,
        instructions: str = "",
        describe: Callable[[dict[str, Any]], str] = as_text,
        invalid_reward: float = 0.0,
    ) -> None:
        if not str(url).startswith(("http://", "https://")):
            raise InputError(f"The url of an OpenEnv server starts with http:// or https://, unlike {url!r:.80}.")
        self.instructions, self.describe, self.invalid_reward = instructions, describe, invalid_reward
        self.tools: list[dict[str, Any]] | None = None
        self._session = OpenEnvSession(url)

    async def reset(self, task: Task) -> list[Message]:
        schema = await asyncio.wrap_future(background.run_async(self._session.open()))
        fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        required, hint = schema.get("required", []), ""
        self._is_mcp = fields.keys() <= {"type", "tool_name", "arguments"}
        if self._is_mcp:
            listed = (await self._call("step", {"type": "list_tools"}))["observation"]["tools"]
            self.tools = [_tool(each["name"], each["description"], each["input_schema"]) for each in listed]
        elif len(required) == 1 and fields[required[0]].get("type") in ("string", "integer", "number"):
            self._field = required[0]
            hint = f"Each turn, reply with only the {self._field}. {fields[self._field].get('description', '')}"
        else:
            parameters = {key: schema[key] for key in ("type", "required", "$defs") if key in schema}
            self.tools = [
                _tool(_ACT, schema.get("description", "Take an action."), parameters | {"properties": fields})
            ]
        first = await self._call("reset", {"seed": seed_of(task), **task.row})
        messages = as_messages(task.prompt or [])
        texts = [self.instructions, self.describe(first["observation"]), hint.strip()]
        if messages and messages[-1]["role"] == "user" and isinstance(messages[-1]["content"], str):
            texts.insert(0, messages.pop()["content"])
        if text := "\n\n".join(filter(None, texts)):
            messages.append({"role": "user", "content": text})
        if not messages:
            raise InputError("This OpenEnv server's first observation is empty. Give instructions, or prompts.")
        return messages

    async def step(self, message: Message) -> Step:
        if self.tools is None:
            return await self._act({self._field: reply(message).strip()}, {"role": "user"})
        if MALFORMED in message:
            return self._invalid(message[MALFORMED], {"role": "tool", "name": "error"})
        steps: list[Step] = []
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            address = {"role": "tool", "name": name} | ({"tool_call_id": call["id"]} if "id" in call else {})
            if self._is_mcp:
                steps.append(await self._act({"type": "call_tool", "tool_name": name, "arguments": arguments}, address))
            elif name == _ACT:
                steps.append(await self._act(arguments, address))
            else:
                steps.append(self._invalid(f"The only tool is {_ACT}.", address))
            if steps[-1].done:
                break
        return Step(
            [each for step in steps for each in as_messages(step.messages)],
            sum(step.reward or 0.0 for step in steps),
            not steps or steps[-1].done,
            {"env/invalid_actions": sum(step.metrics["env/invalid_actions"] for step in steps)},
        )

    def close(self) -> None:
        background.run_async(self._session.close())

    async def _act(self, action: dict[str, Any], address: Message) -> Step:
        try:
            result = await self._call("step", action)
        except Refused as error:  # Many envs raise on an illegal move.
            return self._invalid(str(error), address)
        observation = result["observation"]
        error_text = (observation.get("error") or {}).get("message") if self._is_mcp else None
        text = (error_text or _tool_output(observation.get("result"))) if self._is_mcp else self.describe(observation)
        metrics = {"env/invalid_actions": float(bool(error_text))}
        return Step([address | {"content": text}], float(result["reward"] or 0.0), result["done"], metrics)

    def _invalid(self, reason: str, address: Message) -> Step:
        message = address | {"content": f"Invalid action: {reason}"}
        return Step([message], self.invalid_reward, metrics={"env/invalid_actions": 1})

    async def _call(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        return await asyncio.wrap_future(background.run_async(self._session.call(kind, data)))


def _tool(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _tool_output(result: Any) -> Any:
    """MCP's content blocks are also a message's parts."""
    return result["content"] if isinstance(result, dict) and isinstance(result.get("content"), list) else result
