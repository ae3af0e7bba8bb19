"""Reads CSV and TSV as people save them, and finds the header of any table."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from rlkit.errors import InputError
from rlkit.tasks.cells import read_cells
from rlkit.tasks.columns import folded, has_usual_name, match
from rlkit.tasks.rows import MAX_ROW_CHARACTERS, TOO_LONG, Rows

logger = logging.getLogger(__name__)

Record = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""
_TOP = 20
"""The header is among this many rows."""


def read_table(name: str, text: str, tsv: bool = False) -> Rows:
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{name}, line {line}: a NUL character is not text. Remove it, or save the file as UTF-8.")
    if text.lstrip().startswith("```"):  # Pasted with its Markdown fence, whose first line passes as a title.
        text = text.rstrip().removesuffix("```")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    dialect = _dialect(text)
    if tsv and dialect["delimiter"] == "\t" and _quotes_are_text(name, text):
        dialect["quoting"] = csv.QUOTE_NONE
    advice = f"Put double quotes around text that holds {dialect['delimiter']!r}."
    rows = table_rows(name, _records(name, text, dialect), advice)
    return read_cells(rows, semicolons=dialect["delimiter"] == ";")


def table_rows(name: str, records: Iterator[Record], advice: str) -> Rows:
    """Titles above the header, copies of it and columns without a name are passed over."""
    if not (top := list(itertools.islice(records, _TOP))):
        return Rows(name, [])
    first = find_header(top)
    start, header = top[first][0], [cell.strip() for cell in top[first][1]]
    if first:
        logger.info("%s: the header is on line %d; what stands above it is taken as a title.", name, start)
    if twice := [column for i, column in enumerate(header) if column and column in header[:i]]:
        raise InputError(f'{name}, line {start}: two columns are named "{twice[0]}". Rename one.')
    width = _width(header)
    order, names, longest = header, sorted(map(_name, header[:width])), max(map(len, header)) + 8
    rows: list[dict[str, Any]] = []
    lines = []
    for line, cells in itertools.chain(top[first + 1 :], records):
        if len(cells) > width and _width(cells) > width:
            raise InputError(
                f"{name}, line {line}: {len(cells)} cells under the {width} names on line {start}. {advice}"
            )
        may_be_header = len(cells) >= width and len(last := cells[width - 1]) < longest and _name(last) in names
        if may_be_header and sorted(map(_name, cells[:width])) == names:  # Files were joined, perhaps in other orders.
            order = [match(cell.strip('\ufeff"'), header) or "" for cell in cells[:width]]
            continue
        row = dict(zip(order, cells, strict=False))
        row.pop("", None)
        rows.append(row)
        lines.append(line)
    if rows:
        rows[0] = dict.fromkeys(filter(None, header)) | rows[0]
    return Rows(name, rows, lines)


def find_header(top: Sequence[Record]) -> int:
    """The first row that has a usual column name and is wider than all above it; else the first of several cells."""
    widths = [_width(cells) for _, cells in top]
    for i, (_, cells) in enumerate(top):
        is_title = widths[i] == 1 < max(widths)
        if has_usual_name(cells) and not is_title and widths[i] > max(widths[:i], default=0):
            return i
    if max(widths) == 1:
        return next((i for i, (_, cells) in enumerate(top[:3]) if has_usual_name(cells)), 0)
    return next(i for i, width in enumerate(widths) if width > 1)


def _name(cell: str) -> str:
    return folded(cell.strip('\ufeff"'))


def _width(cells: Sequence[str]) -> int:
    return max((i + 1 for i, cell in enumerate(cells) if cell.strip()), default=0)


def _dialect(text: str) -> dict[str, Any]:
    """The delimiter that gives the likeliest header. The rows have no say: prose and LaTeX mislead ``csv.Sniffer``."""
    choices = []
    for delimiter in "\t;,|\0":  # With NUL there is one column, and commas are text.
        top: list[Record] = []
        with contextlib.suppress(InputError):
            top.extend(itertools.islice(_records("", text[:65536], {"delimiter": delimiter, "strict": False}), _TOP))
        first = find_header(top) if top else 0
        line, cells = top[first] if top else (0, [])
        if len(cells) > 1 or delimiter == "\0":
            usual = has_usual_name(cells)
            spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
            has_rows = not first or {len(row) for _, row in top[first + 1 : first + 4]} == {len(cells)}
            rank = (usual, usual or (_width(cells) > 1 and has_rows), -line, len(cells))
            choices.append((rank, {"delimiter": delimiter, "skipinitialspace": spaced}))
    return max(choices, key=lambda choice: choice[0])[1]


def _quotes_are_text(name: str, text: str) -> bool:
    """Plain TSV has no quoting, but spreadsheets and pandas quote it as they do CSV.

    Quotes are text if each line is a whole row, and reading them as CSV does would fail or join rows.
    """
    if '"' not in text:
        return False
    lines = list(_records(name, text, {"delimiter": "\t", "quoting": csv.QUOTE_NONE}))
    start, header = lines[find_header(lines[:_TOP])]
    rows = [cells for line, cells in lines if line >= start]
    if any(len(cells) != len(header) for cells in rows):
        return False
    try:
        quoted = [cells for line, cells in _records(name, text, {"delimiter": "\t"}) if line >= start]
    except InputError:
        return True
    # A quoted cell's next line may start with a tab, as code does.
    if len(quoted) == len(rows) or (header[0] and any(not cells[0] for cells in rows)):
        return False
    logger.warning("%s: each line is a whole row, so quotes are read as text, and not as cells of several lines.", name)
    return True


def _records(name: str, text: str, dialect: dict[str, Any]) -> Iterator[Record]:
    """The rows that are not empty."""
    dialect = {"strict": True, **dialect}
    reader = csv.reader(io.StringIO(text), **dialect)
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
