"""Reads Excel workbooks. Each sheet is a table, with its cells as the text that a CSV file of it would have."""

from __future__ import annotations

import datetime
import functools
import io
import warnings
from typing import Any

from rlkit.errors import InputError, import_extra
from rlkit.tasks.cells import read_cells
from rlkit.tasks.columns import has_usual_name
from rlkit.tasks.rows import Rows, Splits
from rlkit.tasks.tables import table_rows

Sheet = dict[int, list[Any]]
"""The cells of each row that is not empty, by its number."""


def read_workbook(name: str, data: bytes) -> Rows | Splits:
    """Of several sheets, those with a usual column name are the splits. Hidden ones are left out."""
    sheets = _load(name, data, data_only=True)
    formulas = _load(name, data, data_only=False)
    tables = [
        title
        for title, sheet in sheets.items()
        if any(has_usual_name([_text(cell) for cell in cells]) for cells in list(sheet.values())[:20])
    ]
    splits: Splits = {
        t: functools.partial(_rows, f"{name}, sheet {t}", sheets[t], formulas[t]) for t in tables or sheets
    }
    return splits or Rows(name, [])


def _load(name: str, data: bytes, data_only: bool) -> dict[str, Sheet]:
    openpyxl = import_extra("openpyxl", "data")
    sheets = {}
    try:
        with warnings.catch_warnings(action="ignore"):  # Of styles and extensions that it does not keep.
            for sheet in openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=data_only).worksheets:
                sheet.reset_dimensions()  # Some programs store a wrong size, and the rest would be cut off.
                rows = {n: list(row) for n, row in enumerate(sheet.rows, 1) if any(c.value is not None for c in row)}
                if rows and sheet.sheet_state == "visible":
                    sheets[sheet.title] = rows
    except Exception as error:
        raise InputError(f"{name} is not a whole Excel workbook. Save it again as .xlsx. {error}") from None
    return sheets


def _rows(name: str, sheet: Sheet, formulas: Sheet) -> Rows:
    _check_formulas(name, sheet, formulas)
    records = ((number, [_text(cell) for cell in cells]) for number, cells in sheet.items())
    rows = table_rows(name, (record for record in records if "".join(record[1]).strip()), "Name each column.")
    for index, row in enumerate(rows):
        for cell in sheet[rows.line(index)]:
            if isinstance(cell.value, datetime.date) and "y" not in cell.number_format.lower():
                for column in (column for column, text in row.items() if text == _text(cell)):
                    why = "is a date, which is what Excel makes of 1/2. Format the column as text, and type it again."
                    rows.doubt(column, index, f"{_text(cell)} {why}")
    return read_cells(rows)


def _check_formulas(name: str, sheet: Sheet, formulas: Sheet) -> None:
    """A file that a program wrote has formulas without results. One whose result is empty text has the type "str"."""
    for number, cells in sheet.items():
        for cell, source in zip(cells, formulas[number], strict=True):
            if source.data_type == "f" and cell.value is None and cell.data_type != "str":
                raise InputError(
                    f"{name}, cell {source.coordinate}: the formula has no stored value. "
                    "Open the file in a spreadsheet program, and save it again."
                )


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, datetime.time) and "s" not in cell.number_format:
        return f"{value.hour}:{value.minute:02}"
    if isinstance(value, int | float) and not isinstance(value, bool):
        if "%" in cell.number_format:
            return f"{value * 100:.15g}%"
        if isinstance(value, float):
            return f"{value:.15g}"  # Excel keeps 15 digits.
        return str(value).zfill(len(cell.number_format) if not cell.number_format.strip("0") else 0)
    return "" if value is None else str(value)
