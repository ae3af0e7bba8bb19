"""The value of one argument, from the text of a call that is not JSON."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

_JSON_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_WORDS = {"True": "true", "False": "false", "None": "null"}
_PIECE = r"""(?P<json>"(?:[^"\\]|\\.)*")|(?P<python>'(?:[^'\\]|\\.)*')|(?P<word>[^\s"'\[\]{}:,]+)(?P<key>\s*:)?"""


def literal(text: str, quote: str = "") -> Any:
    """A JSON or Python literal. Its keys may be bare, and its strings unescaped between two of ``quote``."""

    def as_json(piece: re.Match[str]) -> str:
        if quote and piece["raw"] is not None:
            return json.dumps(piece["raw"])
        if piece["python"]:
            return json.dumps(ast.literal_eval(piece[0].replace("\n", r"\n")))
        return json.dumps(piece["word"]) + ":" if piece["key"] else _WORDS.get(piece[0], piece[0])

    raw = f"{re.escape(quote)}(?P<raw>.*?){re.escape(quote)}|" if quote else ""
    try:
        return json.loads(re.sub(raw + _PIECE, as_json, text, flags=re.DOTALL), strict=False)
    except SyntaxError as error:
        raise ValueError(error.msg) from None


def typed(text: str, schema: Any) -> Any:
    """For formats that write ``7`` and ``"7"`` alike: the schema decides. Text that is no literal stays text."""
    types = _types(schema)
    if types == {"string"}:
        return text
    try:
        value = literal(text)
    except ValueError:
        return text
    if isinstance(value, str) or ("string" in types and not types & _JSON_TYPES[type(value)]):
        return text
    return value


def _types(schema: Any) -> set[str]:
    if not isinstance(schema, Mapping):
        return set()
    own = schema.get("type") or ["string" for item in schema.get("enum", ()) if isinstance(item, str)]
    options = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    nullable = ["null"] if schema.get("nullable") else []
    return {*([own] if isinstance(own, str) else own), *nullable}.union(*map(_types, options))
