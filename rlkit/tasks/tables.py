"""Reads CSV and TSV as people save them."""

from __future__ import annotations

import csv
import io
import itertools
import logging
import re
from collections.abc import Iterator
from typing import Any

from rlkit.errors import InputError
from rlkit.tasks.rows import MAX_ROW_CHARACTERS, PROMPT_COLUMNS, TOO_LONG, Row, Rows

logger = logging.getLogger(__name__)

_KNOWN_HEADERS = (*PROMPT_COLUMNS, "text")


def read_table(name: str, text: str) -> Rows:
    """Every cell is text. Titles above the header, empty rows and columns without a name are passed over."""
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{name}, line {line}: a NUL character is not text. Remove it, or save the file as UTF-8.")
    if text.lstrip().startswith("```"):  # Pasted with its Markdown fence, whose first line passes as a title.
        text = text.rstrip().removesuffix("```")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    dialect = _dialect(text)
    records = _records(name, text, dialect)
    top = list(itertools.islice(records, 20))
    wide = (i for i, (_, cells) in enumerate(top) if sum(bool(cell.strip()) for cell in cells) > 1)
    known = (i for i, (_, cells) in enumerate(top[:3]) if "".join(cells).strip().lower() in _KNOWN_HEADERS)
    first = next(itertools.chain(wide, known), 0)
    if not top:
        return Rows(name, [])
    if first:
        logger.info("%s: the header is on line %d; what stands above it is taken as a title.", name, top[first][0])
    header = [cell.strip() for cell in top[first][1]]
    if twice := [column for i, column in enumerate(header) if column and column in header[:i]]:
        raise InputError(f'{name}, line {top[first][0]}: two columns are named "{twice[0]}". Rename one.')
    width = max(i for i, column in enumerate(header) if column) + 1
    rows: list[Row] = []
    lines = []
    for line, cells in itertools.chain(top[first + 1 :], records):
        if len(cells) > width and "".join(cells[width:]).strip():
            raise InputError(
                f"{name}, line {line}: {len(cells)} cells under the {width} names on line {top[first][0]}. "
                f"Put double quotes around text that holds {dialect['delimiter']!r}."
            )
        row = dict(zip(header, cells, strict=False))
        row.pop("", None)
        rows.append(row)
        lines.append(line)
    if rows:
        rows[0] = dict.fromkeys(filter(None, header)) | rows[0]
    return Rows(name, rows, lines)


def _dialect(text: str) -> dict[str, Any]:
    """The delimiter and spacing of a table, sniffed in its header alone: prose and LaTeX mislead a sniffer."""
    top = [line for line in text[:65536].split("\n") if line.strip(' \t,;|"')][:5]
    names = [[name.strip(' "').lower() for name in re.split(r"[\t;,|]", line)] for line in top]
    known = [line for line, cells in zip(top, names, strict=True) if set(cells) & set(_KNOWN_HEADERS)]
    wide = [line for line, cells in zip(top, names, strict=True) if sum(map(bool, cells)) > 1]
    header = re.sub("[\"']", "", "".join((known or wide)[:1])[:2000])
    sniffer = csv.Sniffer()
    sniffer.preferred = list("\t;,|")
    try:
        found = sniffer.sniff(header, "\t;,|")
    except csv.Error:
        return {"delimiter": "\0"}  # One column, so commas are text.
    return {"delimiter": found.delimiter, "skipinitialspace": found.skipinitialspace}


def _records(name: str, text: str, dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with the line on which it starts."""
    reader = csv.reader(io.StringIO(text), strict=True, **dialect)
    line = 1
    try:
        for cells in reader:
            if len(content := "".join(cells)) > MAX_ROW_CHARACTERS:
                raise csv.Error("limit")
            if content.strip():
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        advice = f'a quoted cell is not closed properly ({error}). Quote the whole cell, and write " in it as "".'
        raise InputError(f"{name}, line {line}: {TOO_LONG if 'limit' in str(error) else advice}") from None
