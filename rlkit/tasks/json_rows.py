"""Reads rows from JSON text."""

from __future__ import annotations

import functools
import json
import re
from typing import Any

from rlkit.errors import InputError
from rlkit.tasks.columns import TEXT_COLUMNS, folded, has_usual_name
from rlkit.tasks.layouts import is_conversation
from rlkit.tasks.rows import MAX_DEPTH, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, Rows, Splits, as_row

_WRAPPERS = ("data", "rows", "records", "prompts", "train", "validation", "test")


def read_json(name: str, text: str) -> Rows | Splits:
    """One array of rows, rows one after another, or one object around them: people give all either extension."""
    decode, skip = json.JSONDecoder().raw_decode, re.compile(r"[\s,\ufeff]*").match
    rows: list[Any] = []
    lines = []
    line, counted, end, in_array = 1, 0, 0, False
    while (start := skip(text, end).end()) < len(text):  # type: ignore[union-attr]
        if text[start] == ("]" if in_array else "[") and (in_array or not end):
            end, in_array = start + 1, not in_array
            continue
        line, counted = line + text.count("\n", counted, start), start
        try:
            row, end = decode(text, start)
        except RecursionError:
            raise InputError(f"{name}, line {line}: {TOO_DEEP}") from None
        except ValueError as error:
            raise InputError(f"{name}, line {line}: the row is not valid JSON. Mend or remove it. {error}") from None
        is_whole_file = not rows and not in_array and skip(text, end).end() == len(text)  # type: ignore[union-attr]
        if is_whole_file and isinstance(row, dict) and (inside := _unwrapped(name, row)):
            return inside
        if end - start > MAX_ROW_CHARACTERS:
            raise InputError(f"{name}, line {line}: {TOO_LONG}")
        if type(row) is not dict or text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:
            row = as_row(row, lambda line=line: f"{name}, line {line}")  # type: ignore[misc]
        rows.append(row)
        lines.append(line)
    if in_array:
        raise InputError(f'{name}, line {line}: the array has no closing "]". Was the file cut short?')
    return Rows(name, rows, lines)


def _unwrapped(name: str, whole: dict[str, Any]) -> Rows | Splits | None:
    """The rows in a file's only object, unless that is itself a row."""
    texts = [value for key, value in whole.items() if folded(key) in TEXT_COLUMNS]
    if any(isinstance(value, str) or is_conversation(value) for value in texts):
        return None
    if texts and all(isinstance(value, dict) for value in whole.values()):  # pandas' default: {column: {index: value}}
        return Rows.of(name, ({key: column.get(i) for key, column in whole.items()} for i in texts[0]))
    if texts and all(isinstance(value, list) and len(value) == len(texts[0]) for value in whole.values()):
        return Rows.of(name, (dict(zip(whole, values, strict=True)) for values in zip(*whole.values(), strict=True)))
    lists = {key: value for key, value in whole.items() if isinstance(value, list) and value}
    if {"columns", "data"} <= lists.keys() and all(isinstance(row, list) for row in whole["data"]):  # Its "split".
        return Rows.of(name, (dict(zip(map(str, whole["columns"]), row, strict=False)) for row in whole["data"]))
    return {
        key: functools.partial(Rows.of, f'{name}, "{key}"', value)
        for key, value in lists.items()
        if key in _WRAPPERS or (isinstance(value[0], dict) and has_usual_name(list(value[0])))
    }
