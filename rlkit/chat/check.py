"""Writes a message of each kind and reads it back, so that a format which loses one stops a run at its start."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rlkit.chat.messages import MALFORMED, Message, Tools
from rlkit.chat.reasoning import split_reasoning
from rlkit.chat.template import ANSWER, HERMES, PROBE_TOOLS, THOUGHT, USER, assistant, result, schema
from rlkit.errors import InputError

if TYPE_CHECKING:
    from rlkit.chat.renderer import Renderer

_ARGUMENTS = {"code": "7", "count": 7, "items": [True, {"a": "b, c"}], "text": 'a "b"\nc'}
_TOOLS = [schema(code="string", count="integer", items="array", text="string")]


def check_replies(renderer: Renderer) -> None:
    """An answer, and one after reasoning. A template that shows no reply can still prompt a single turn."""
    if renderer.turns.shows_replies:
        _read_back(renderer, "an answer", assistant(ANSWER))
        if not renderer.closes_reasoning(renderer.render([USER])):
            _read_back(renderer, "reasoning", assistant(ANSWER, reasoning_content=THOUGHT))


def check_calls(renderer: Renderer) -> None:
    """Calls with arguments of each type, and their results."""
    template = renderer.template
    unwritten = template.shows_tools and not template.shows_calls
    has_parser = getattr(renderer.tokenizer, "response_template", None)
    if unwritten and not has_parser and HERMES[0] not in template.probe([USER], PROBE_TOOLS):
        raise InputError(
            "The model's chat template lists tools, but never shows how a call is written, so none could be read. "
            "Use a template that writes tool_calls, or set tokenizer.response_template."
        )
    count = 2 if template.shows_parallel_calls else 1
    message = assistant("", *[_ARGUMENTS, {}][:count])
    _read_back(renderer, "a tool call", message, _TOOLS)
    renderer.render([USER, message, *map(result, range(count))], _TOOLS)


def same_message(one: Message, other: Message) -> bool:
    """Whether two replies say the same, but for outer white space."""
    return _gist(one) == _gist(other) and one.get("tool_calls") == other.get("tool_calls")


def _gist(message: Message) -> tuple[Any, ...]:
    thought, answer = split_reasoning(message)
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return thought and thought.strip(), answer.strip(), calls, MALFORMED in message


def _read_back(renderer: Renderer, kind: str, message: Message, tools: Tools | None = None) -> None:
    context = renderer.render([USER], tools)
    ids = renderer.write(context, message)
    read = renderer.parse(context, ids)
    (thought, *rest), (wanted, *wanted_rest) = _gist(read), _gist(message)
    if (thought or None, rest) != (wanted, wanted_rest):
        raise InputError(
            f"With the model's chat template, {kind} cannot be read back: it is written as "
            f"{renderer.reader.decode(ids)!r:.400}, and read as {read!r:.400}. Use another template"
            + (", or set tokenizer.response_template." if tools else ".")
        )
