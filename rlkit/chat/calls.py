"""Reads tool calls by a grammar that is learnt from how the template writes some."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rlkit.chat.messages import Tools, standard_call
from rlkit.chat.template import HERMES, NAME, assistant
from rlkit.chat.values import literal, typed

Call = dict[str, Any]
Writer = Callable[[Sequence[Call]], str]

_KEYS = "zqKeyA", "zqKeyB"
_TEXT, _NUMBER = "zqText", 73519
_AWKWARD = f"{_TEXT}<\n{_TEXT}"
"""Some formats escape such a string, and some wrap it."""
_VALUE = re.compile(f"{_TEXT}(?:<.{{1,2}}{_TEXT})?|{_NUMBER}", re.DOTALL)
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_BARE_CALL = re.compile(r'\A\s*(?=\{\s*"(?:name|type)"\s*:.*"(?:parameters|arguments)"\s*:)', re.DOTALL)
_LAST_LINE_CALL = re.compile(r'\n(?=\{"name": "[\w.-]+", "parameters": .*\}\s*\Z)')
_DECODER = json.JSONDecoder(strict=False)


class CallFormat:
    """Calls whose arguments are a JSON object, which either holds the name too or follows it.

    Args:
        first: The text before the first call's object. ``NAME`` stands for the name.
        between: The text between two objects.
        last: The text after the last one.
        frame: What the model also writes in a turn without calls.
    """

    is_json = True

    def __init__(self, first: str, between: str, last: str, frame: str = "", holds_name: bool = True) -> None:
        self.holds_name, self._last = holds_name, last.strip()
        tags = [tag.partition(NAME)[0] for tag in _TAG.findall(first) if tag not in frame]
        self.sign = next(iter(tags), first.partition(NAME)[0].strip())
        self.markup = first + between + last
        self._first = re.compile(self._head(first.lstrip()))
        self._next = re.compile((rf"\s*{self._head(between)}|" if between else "") + rf"\s*{_loose(last)}")

    def read(self, text: str, tools: Tools) -> tuple[str, list[Call]]:
        """The text around the calls, and the calls. Raises ``ValueError`` at one that is begun and not right."""
        prose, calls, at = "", [], 0
        while match := self._first.search(text, at):
            prose += text[at : match.start()]
            while match.lastgroup:
                call, match = self._call(text, match, tools)
                calls.append(standard_call(call))
            at = match.end()
        prose += text[at:]
        if self.sign in prose:
            raise ValueError(f"Expecting a whole call after {self.sign}")
        return prose, calls

    def _head(self, text: str) -> str:
        if self.holds_name:
            return rf"{_loose(text)}\s*(?P<object>)"
        # What stands between the name and the arguments varies: gpt-oss has two ways, and Mistral may add an id.
        return _loose(text.rpartition(NAME)[0] + NAME) + r"[^{]{0,80}(?=\{)"

    def _call(self, text: str, head: re.Match[str], tools: Tools) -> tuple[Any, re.Match[str]]:
        """The call after ``head``, and the match of what follows it: with a group if that is another call."""
        # Decoding from the front, rather than cutting at the closing tag, lets arguments contain the tags.
        value, end = _DECODER.raw_decode(text, head.end())
        if not (following := self._next.match(text, end)):
            raise ValueError(f"Expecting {self._last} after the JSON object")
        return value if self.holds_name else {"name": head["name"], "arguments": value}, following


class BareCallFormat(CallFormat):
    """Llama 3's: a JSON object with no tag around it."""

    def __init__(self) -> None:
        super().__init__("", "", "")

    def read(self, text: str, tools: Tools) -> tuple[str, list[Call]]:
        if not (start := _BARE_CALL.match(text) or _LAST_LINE_CALL.search(text)):
            return text, []
        return text[: start.start()], [standard_call(_DECODER.decode(text[start.end() :]))]


@dataclass(frozen=True)
class _Spelling:
    """How one kind of value is written.

    Attributes:
        open: From the key to the value.
        close: From the value to the next ``key``, the next call's ``name``, or the end of the calls.
        decode: From the text between them to the value. ``None`` where only the schema can tell.
    """

    open: re.Pattern[str]
    close: re.Pattern[str]
    decode: Callable[[str], Any] | None


class KeyValueCallFormat(CallFormat):
    """Calls with marks around each key and value: XML, Python's syntax, Gemma's."""

    is_json = False

    def __init__(self, write: Writer, frame: str) -> None:
        empty = write(_probes({}))
        first, last = empty[: empty.rindex(NAME) + len(NAME)], empty.rpartition(NAME)[2]
        between = write(_probes({}, {}))[len(first) :].removesuffix(last)
        super().__init__(first, between, last, frame)
        samples = [self._sample(write, value, len(first)) for value in (_AWKWARD, _TEXT, _NUMBER)]
        self.markup += "".join(part for sample in samples for part in sample)
        (to_key, text_open, *_), (_, number_open, *_) = samples[1:]
        key = r'[^<>"\n]' if text_open.startswith(tuple('<>"')) else r"[\w.$-]"
        self._key = rf"\s*+(?P<key>{key}++)(?={'|'.join(_loose(sample[1].rstrip()) for sample in samples)})"
        self._after_name = self._close(to_key, between, last, space=r"\s*")
        quote = text_open.removeprefix(number_open) if text_open.startswith(number_open) else ""
        decoders: list[Any] = [None] * 3
        if text_open != number_open:
            escapes = samples[0][2] != _AWKWARD
            text = (lambda raw: literal(quote + raw + quote)) if escapes else str
            decoders = [text, text, lambda raw: literal(raw, quote if len(quote) > 1 else "")]
        self._spellings = [
            _Spelling(re.compile(_loose(opening.rstrip()) + _optional(opening, -1)), self._close(*after), decode)
            for (_, opening, _, *after), decode in zip(samples, decoders, strict=True)
        ]

    @staticmethod
    def _sample(write: Writer, value: Any, start: int) -> list[str]:
        """The texts before a key, before a value, of the value, and from it to a key, a call and the end."""
        arguments = dict.fromkeys(_KEYS, value)
        one, two = (write(_probes(*[arguments] * count))[start:] for count in (1, 2))
        to_key, opening, to_next, _, last = re.split("|".join([*_KEYS, _VALUE.pattern]), one, flags=re.DOTALL)
        to_call = two[len(one) - len(last) :].partition(_KEYS[0])[0].removesuffix(to_key)
        return [to_key, opening, _VALUE.findall(one)[0], to_next, to_call, last]

    def _close(self, to_key: str, to_call: str, last: str, space: str = "") -> re.Pattern[str]:
        """White space beside a value is the value's own, but for what the template puts there."""
        texts = [(to_key, self._key), *([(to_call, "")] if NAME in to_call else []), (last, "")]
        return re.compile("|".join((space or _optional(t, 0)) + _loose(t.lstrip()) + key for t, key in texts))

    def _head(self, text: str) -> str:
        return _loose(text)

    def _call(self, text: str, head: re.Match[str], tools: Tools) -> tuple[Any, re.Match[str]]:
        functions = (tool.get("function", tool) for tool in tools)
        schema = next((f.get("parameters") for f in functions if f.get("name") == head["name"]), None) or {}
        arguments: dict[str, Any] = {}
        if not (match := self._after_name.match(text, head.end())):
            raise ValueError(f"Expecting the arguments of {head['name']}")
        while key := match["key"]:
            arguments[key], match = self._value(text, match.end(), (schema.get("properties") or {}).get(key))
        return {"name": head["name"], "arguments": arguments}, match

    def _value(self, text: str, at: int, schema: Any) -> tuple[Any, re.Match[str]]:
        for spelling in self._spellings:
            if opening := spelling.open.match(text, at):
                # What ends a value may also stand inside it, as a comma does in a list.
                for close in spelling.close.finditer(text, opening.end()):
                    raw = text[opening.end() : close.start()]
                    try:
                        return spelling.decode(raw) if spelling.decode else typed(raw, schema), close
                    except ValueError:
                        continue
        raise ValueError("Expecting a value, then another argument or the end of the call")


def learn_format(write: Writer, frame: str) -> CallFormat | None:
    """The format in which ``write`` gives calls as text, or ``None`` if it is of no known kind."""
    arguments = {_KEYS[0]: _TEXT}
    one, two = write(_probes(arguments)), write(_probes(arguments, arguments))
    if not (objects := _objects(one, arguments)):
        try:
            return KeyValueCallFormat(write, frame)
        except (ValueError, IndexError):
            return None
    start, end, holds_name = objects[0]
    pair = _objects(two, arguments)
    between = two[pair[0][1] : pair[1][0]] if len(pair) == 2 else ""
    return CallFormat(one[:start], between, one[end:], frame, holds_name) if one[:start].strip() else BARE_FORMAT


def _objects(text: str, arguments: dict[str, Any]) -> list[tuple[int, int, bool]]:
    """Where the JSON objects of the probes start and end, and whether they hold the name."""
    found: list[tuple[int, int, bool]] = []
    for brace in re.finditer(r"\{", text):
        try:
            value, end = _DECODER.raw_decode(text, brace.start())
        except ValueError:
            continue
        if (value == arguments or value.get("name") == NAME) and not (found and end <= found[-1][1]):
            found.append((brace.start(), end, value != arguments))
    return found


def _probes(*arguments: dict[str, Any]) -> list[Call]:
    return assistant("", *arguments)["tool_calls"]


def _loose(text: str) -> str:
    """A pattern for ``text`` with any white space between its words and tags, and any name for ``NAME``."""
    pieces = re.split(r"\s+|(?<=[>\]])(?=.)|(?<=.)(?=<)", text)
    pattern = r"\s*+".join(map(re.escape, pieces))
    return pattern.replace(NAME, r"(?P<name>[\w./-]{1,128}+)", 1).replace(NAME, r"[\w./-]++")


def _optional(text: str, side: int) -> str:
    """A pattern for the white space at the start (0) or the end (-1) of ``text``, or for none."""
    space = re.split(r"\S+", text)[side]
    return f"(?:{re.escape(space)})?"


HERMES_FORMAT, BARE_FORMAT = CallFormat(HERMES[0], "", HERMES[1]), BareCallFormat()
