"""Reads a data file, by the format that its extension names."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Callable
from pathlib import Path

from rlkit.errors import InputError, import_extra
from rlkit.tasks.rows import MAX_DEPTH, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, Rows, checked_row
from rlkit.tasks.tables import read_table


def read_file(path: Path) -> Rows:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give a data file, or a hub id such as owner/name.") from None
    if path.suffix.lower() not in READERS:
        raise InputError(f"{path}: unknown format. The name must end in one of {', '.join(READERS)}.")
    return READERS[path.suffix.lower()](str(path), data)


def _decode(name: str, data: bytes) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: the text is not UTF-8. Save the file again as UTF-8.") from None


def _read_json(name: str, data: bytes) -> Rows:
    """One array of rows, or rows one after another: people give both the extension of either."""
    text = _decode(name, data)
    decode, skip = json.JSONDecoder().raw_decode, re.compile(r"[\s,\ufeff]*").match
    rows, lines = [], []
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
        if end - start > MAX_ROW_CHARACTERS:
            raise InputError(f"{name}, line {line}: {TOO_LONG}")
        if type(row) is not dict or text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:
            row = checked_row(row, lambda line=line: f"{name}, line {line}")  # type: ignore[misc]
        rows.append(row)
        lines.append(line)
    if in_array:
        raise InputError(f'{name}, line {line}: the array has no closing "]". Was the file cut short?')
    return Rows(name, rows, lines)


def _read_table(name: str, data: bytes) -> Rows:
    return read_table(name, _decode(name, data))


def _read_parquet(name: str, data: bytes) -> Rows:
    arrow, parquet = import_extra("pyarrow", "data"), import_extra("pyarrow.parquet", "data")
    try:
        table = parquet.ParquetFile(arrow.BufferReader(data)).read()
    except (arrow.ArrowException, OSError) as error:
        raise InputError(f"{name} is not a whole Parquet file. Write it again. {error}") from None
    return Rows.of(name, table.to_pylist())


READERS: dict[str, Callable[[str, bytes], Rows]] = {
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".csv": _read_table,
    ".tsv": _read_table,
    ".parquet": _read_parquet,
}
