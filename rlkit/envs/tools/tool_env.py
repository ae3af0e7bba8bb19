"""The env that answers a model's tool calls."""

from __future__ import annotations

import asyncio
import functools
import json
import logging
from collections.abc import Callable, Iterable
from typing import Any

from rlkit import background
from rlkit.chat import MALFORMED
from rlkit.chat.messages import as_content
from rlkit.envs.env import Step
from rlkit.envs.tools.tool import Tool, ToolError
from rlkit.errors import InputError, RunError
from rlkit.pictures import Picture, is_picture_part, is_placeholder, path_of
from rlkit.tasks.messages import Message, Prompt
from rlkit.tasks.task import Task

logger = logging.getLogger(__name__)
_reported: set[tuple[str, type]] = set()


class ToolEnv:
    """Runs the model's tool calls, in order, until it answers without one.

    A call that is malformed, unknown, wrongly typed, failing or too slow comes back to the model as an error message.
    A tool shows images by returning a PIL image or a ``Picture``, alone, or in a list or a dict with other values.
    It keeps nothing between turns, and calling it returns itself, so ``env=ToolEnv([...])`` serves every episode.

    Args:
        tools: Plain or async functions, or ``Tool``s.
        timeout: Seconds for one call. After that, a tool is interrupted, or cancelled if it is async.
        max_output_chars: A longer result is shortened to its start and end.
    """

    def __init__(
        self, tools: Iterable[Callable[..., Any] | Tool], timeout: float = 30.0, max_output_chars: int = 4000
    ) -> None:
        if timeout <= 0 or max_output_chars < 2:
            raise InputError(f"ToolEnv needs timeout > 0 and max_output_chars > 1, not {timeout}, {max_output_chars}.")
        self.timeout, self.max_output_chars = timeout, max_output_chars
        self._given = list(tools)
        self._by_name: dict[str, Tool] = {}
        for given in self._given:
            tool = given if isinstance(given, Tool) else Tool.from_function(given)
            if tool.name in self._by_name:
                raise InputError(f"Two tools are named {tool.name}. Rename one.")
            self._by_name[tool.name] = tool
            # A tool that cannot work here says so now, not as an error message in every episode.
            if check_ready := getattr(tool.function, "check_ready", None):
                check_ready()
        if not self._by_name:
            raise InputError("ToolEnv needs at least one tool.")
        self.tools = [tool.schema for tool in self._by_name.values()]

    def __call__(self) -> ToolEnv:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Schemas are made again from the functions, and another machine checks its own sandbox.
        return type(self), (self._given, self.timeout, self.max_output_chars)

    def reset(self, task: Task) -> Prompt:
        if task.prompt is None:
            raise InputError(f"{task.origin}: ToolEnv needs a prompt. Name its column with --prompt_column.")
        return task.prompt

    async def step(self, message: Message) -> Step:
        if MALFORMED in message:
            results = [(self._reply([f"Error: Malformed tool call. {message[MALFORMED]}"], {"name": "error"}), True)]
        else:
            results = [await self._answer(call) for call in message.get("tool_calls") or ()]
        metrics = {"tools/call_frequency": len(results), "tools/failure_frequency": sum(bad for _, bad in results)}
        return Step([reply for reply, _ in results], done=not results, metrics=metrics)

    async def _answer(self, call: dict[str, Any]) -> tuple[Message, bool]:
        name = call["function"]["name"]
        address = {"name": name} | ({"tool_call_id": call["id"]} if "id" in call else {})
        try:
            return self._reply(await self._run(name, call["function"]["arguments"]), address), False
        except ToolError as error:
            return self._reply([f"Error: {error}"], address), True

    async def _run(self, name: str, arguments: dict[str, Any]) -> list[str | Picture]:
        if name not in self._by_name:
            raise ToolError(f"There is no tool {name}. The tools are: {', '.join(self._by_name)}.")
        try:
            return _pieces(await self._call(self._by_name[name], arguments))
        except (ToolError, InputError, RunError):
            raise
        except Exception as error:
            if (name, type(error)) not in _reported:  # It may be the tool that is wrong, and not the model's call.
                _reported.add((name, type(error)))
                logger.warning(
                    "The tool %s raised. The model reads such errors; this is the first:", name, exc_info=True
                )
            raise ToolError(f"{type(error).__name__}: {error}") from error

    async def _call(self, tool: Tool, arguments: dict[str, Any]) -> Any:
        function = functools.partial(tool.function, **tool.convert(arguments))
        try:
            return await asyncio.wrap_future(background.call_tool(function, self.timeout))
        except background.Overdue:
            raise ToolError(f"{tool.name} gave no result within {self.timeout:g} s.") from None

    def _reply(self, pieces: list[str | Picture], address: dict[str, str]) -> Message:
        limit = self.max_output_chars
        if sum(len(piece) for piece in pieces if isinstance(piece, str)) > limit:
            limit //= sum(isinstance(piece, str) for piece in pieces)
        content = as_content([_cut(piece, limit) if isinstance(piece, str) else piece for piece in pieces])
        return {"role": "tool", **address, "content": content}


def _cut(text: str, limit: int) -> str:
    if (excess := len(text) - limit) > 0:
        head = limit // 2
        text = f"{text[:head]}\n[{excess} characters cut]\n{text[head + excess :]}"
    return text.encode(errors="replace").decode()


def _pieces(result: Any) -> list[str | Picture]:
    """A result as texts and pictures. A path or a URL in it is never opened."""
    if isinstance(result, str):
        return [result]
    items = result if isinstance(result, list | tuple) else [result]
    if any(map(_is_picture, items)):
        texts = (x["text"] if isinstance(x, dict) and x.keys() == {"type", "text"} else x for x in items)
        return [piece for x in texts for piece in ([_picture(x)] if _is_picture(x) else _pieces(x))]
    pictures: list[Picture] = []

    def as_text(value: Any) -> str:
        if not _is_picture(value):
            return str(value)
        pictures.append(_picture(value))
        return f"[picture {len(pictures)}]"

    return [json.dumps(result, ensure_ascii=False, default=as_text), *pictures]


def _is_picture(value: Any) -> bool:
    """A search result such as ``{"type": "image", "url": ...}`` only names one, and stays JSON."""
    return is_picture_part(value) and not is_placeholder(value) and path_of(value) is None


def _picture(value: Any) -> Picture:
    try:
        return Picture.of(value)
    except InputError as error:  # The model's arguments may be the cause, as with a crop of no width.
        raise ToolError(f"The result cannot be shown: {error}") from None
