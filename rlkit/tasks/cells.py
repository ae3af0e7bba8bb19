"""What the text in a table's column stands for: lists, objects, or numbers with a decimal comma.

The whole column decides. Where it cannot, the column has a doubt, which stops a run that takes it for the answer.
"""

from __future__ import annotations

import contextlib
import math
import re
from typing import Any

from rlkit.tasks.columns import TEXT_COLUMNS, folded
from rlkit.tasks.layouts import is_conversation
from rlkit.tasks.literals import parsed
from rlkit.tasks.rows import Rows

Cells = dict[int, Any]
"""By the row's index."""
Doubt = tuple[int, str] | None

_WHOLE = re.compile(r"[-+−]?\d+(?:[\s']\d{3})*")
_AFTER = r"(?:[eE][-+]?\d+| ?[%€]| [^\W\d_]+)?"
"""An exponent or a unit."""
_COMMA = re.compile(rf"[-+−]?(?:\d+|[1-9]\d{{0,2}}(?:[. \u00a0\u202f']\d{{3}})+),\d+{_AFTER}")
_POINT = re.compile(rf"[-+−]?(?:\d+|[1-9]\d{{0,2}}(?:,\d{{3}})+)\.\d+{_AFTER}|[1-9]\d{{0,2}}(?:,\d{{3}}){{2,}}")
_EITHER = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}(?: ?€| [^\W\d_]+)?")
_NUMBER = re.compile(r"-?[\d.,]+-?|\(\d+(?:\.\d+)?\)")
_ERRORS = {"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}
_SEVERAL = re.compile(r"[-\d.]+(?:,[-\d.]+){2,}")


def read_cells(rows: Rows, semicolons: bool = False) -> Rows:
    """Replace the cells that stand for something else. A file with ``semicolons`` is likely to have decimal commas."""
    for column in rows.columns:
        texts, is_text = rows.column(column), folded(column) in TEXT_COLUMNS
        changed, doubt = _containers(texts, is_text)
        if not (is_text or changed or doubt):
            odd = {i: text.strip() for i, text in enumerate(texts) if text and not text.isdecimal()}
            odd = {i: text for i, text in odd.items() if text and not _WHOLE.fullmatch(text)}
            changed, doubt = _decimals(odd, semicolons)
            doubt = doubt or _from_spreadsheet(odd) or _total(rows, texts)
        rows.replace(column, changed)
        if doubt:
            rows.doubt(column, doubt[0], f"{texts[doubt[0]]!r:.60} {doubt[1]}")
    return rows


def _containers(texts: list[str | None], is_text: bool) -> tuple[Cells, Doubt]:
    values = {i: parsed(text) for i, text in enumerate(texts) if text and text[0] in "[{"}
    values = {i: value for i, value in values.items() if not isinstance(value, str)}
    if is_text:
        return {i: value for i, value in values.items() if is_conversation(value) or is_conversation([value])}, None
    # pandas writes no object as JSON, so that one was text to begin with.
    values = {
        i: value for i, value in values.items() if isinstance(value, list) or not re.match(r'{\s*"', texts[i] or "")
    }
    quoted = [i for i, value in values.items() if any(isinstance(item, str | dict) for item in value)]
    if not values:
        return {}, None
    if len(values) < sum(bool(text and text.strip()) for text in texts):
        why = "may be a list or plain text, since other cells are not lists. Make all lists, or save the file as JSONL."
        return {}, (quoted[0], why) if quoted else None
    why = "may be several accepted answers or one answer. Write ['1', '2'] or $[1, 2]$, or save the file as JSONL."
    several = next((i for i, value in values.items() if len(value) > 1), None)
    return values, None if quoted or several is None else (several, why)


def _decimals(cells: Cells, semicolons: bool) -> tuple[Cells, Doubt]:
    """``cells`` are those that are not whole numbers."""
    if not semicolons and not all(_COMMA.fullmatch(text) or _EITHER.fullmatch(text) for text in cells.values()):
        return {}, None
    either = [i for i, text in cells.items() if _EITHER.fullmatch(text)]
    sure = {i: text for i, text in cells.items() if not _EITHER.fullmatch(text)}
    commas = [i for i, text in sure.items() if _COMMA.fullmatch(text)]
    others = any(_POINT.fullmatch(text) or _SEVERAL.fullmatch(text) for text in sure.values())
    if commas and (others or not semicolons):
        return {}, (commas[0], "may be a decimal or a list. Write 3.5 for the one, and 3, 5 for the other.")
    if commas:
        return {i: re.sub(r"[.\s'](?=[\d%])", "", cells[i]).replace(",", ".") for i in commas + either}, None
    why = "may have a decimal mark or a thousands separator. Write 1234 or 1.2340, or save the file with commas."
    return {}, (either[0], why) if semicolons and either and not others else None


def _from_spreadsheet(cells: Cells) -> Doubt:
    if errors := [i for i, text in cells.items() if text in _ERRORS]:
        return errors[0], "is an error of a spreadsheet. Mend or remove the row."
    if all(_NUMBER.fullmatch(text) for text in cells.values()):
        why = "may be an accountant's negative number. Write it with a minus sign in front, or without the marks."
        return next(((i, why) for i, text in cells.items() if text[-1] in ")-"), None)
    return None


def _total(rows: Rows, texts: list[str | None]) -> Doubt:
    if any(folded(cell).rstrip(":") in ("total", "grand_total") for cell in rows[len(rows) - 1].values()):
        with contextlib.suppress(ValueError):
            *numbers, last = (float(text or 0) for text in texts)
            if len(numbers) > 1 and math.isclose(sum(numbers), last):
                return len(numbers), "is the total of the rows above, and no answer. Remove the row."
    return None
