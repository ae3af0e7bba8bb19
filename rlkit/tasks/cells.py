"""What the text in a table's column stands for: lists, objects, or numbers with a decimal comma.

The whole column decides. Where it cannot, the column has a doubt, which stops a run that takes it for the answer.
"""

from __future__ import annotations

import re
from typing import Any

from rlkit.tasks.columns import TEXT_COLUMNS, folded
from rlkit.tasks.layouts import is_conversation
from rlkit.tasks.literals import parsed
from rlkit.tasks.rows import Rows

Cells = dict[int, Any]
"""By the row's index."""
Doubt = tuple[int, str] | None

_COMMA = re.compile(r"[-+−]?(?:\d+|[1-9]\d{0,2}(?:[. \u00a0\u202f']\d{3})+),\d+(?:[eE][-+]?\d+| ?%)?")
_POINT = re.compile(r"[-+−]?(?:\d+|[1-9]\d{0,2}(?:,\d{3})+)\.\d+(?:[eE][-+]?\d+| ?%)?|[1-9]\d{0,2}(?:,\d{3}){2,}")
_EITHER = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")
_SEVERAL = re.compile(r"[-\d.]+(?:,[-\d.]+){2,}")


def read_cells(rows: Rows, decimal_commas: bool) -> Rows:
    """Replace the cells that stand for something else. ``decimal_commas``: the file may have them."""
    for column in rows.columns:
        texts = rows.column(column)
        changed, doubt = _containers(texts, folded(column) in TEXT_COLUMNS)
        if decimal_commas and not (changed or doubt) and folded(column) not in TEXT_COLUMNS:
            changed, doubt = _decimals(texts)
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


def _decimals(texts: list[str | None]) -> tuple[Cells, Doubt]:
    cells = {i: text.strip() for i, text in enumerate(texts) if text and ("," in text or "." in text)}
    either = [i for i, text in cells.items() if _EITHER.fullmatch(text)]
    sure = {i: text for i, text in cells.items() if not _EITHER.fullmatch(text)}
    commas = [i for i, text in sure.items() if _COMMA.fullmatch(text)]
    others = any(_POINT.fullmatch(text) or _SEVERAL.fullmatch(text) for text in sure.values())
    if commas and others:
        return {}, (
            commas[0],
            "may be a decimal or a list, since other cells use commas differently. Write 3.5 or 3, 5.",
        )
    if commas:
        return {i: re.sub(r"[.\s']", "", cells[i]).replace(",", ".") for i in commas + either}, None
    why = "may have a decimal mark or a thousands separator. Write 1234 or 1.2340, or save the file with commas."
    return {}, (either[0], why) if either and not others else None
