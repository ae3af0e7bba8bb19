"""Reads a data file, by the format that its extension names."""

from __future__ import annotations

import bz2
import gzip
import io
import json
import lzma
import mmap
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlkit.errors import InputError
from rlkit.tasks.arrow import read_arrow, read_parquet
from rlkit.tasks.json_rows import read_json
from rlkit.tasks.rows import Rows, Splits
from rlkit.tasks.tables import read_table
from rlkit.tasks.workbooks import read_workbook

MAX_UNPACKED_BYTES = 4 << 30

_COMPRESSIONS: dict[str, Callable[..., io.BufferedIOBase]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_READERS: dict[str, Callable[[str, bytes], Rows | Splits]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), lambda name, data: read_json(name, _decode(name, data))),
    ".csv": lambda name, data: read_table(name, _decode(name, data)),
    ".tsv": lambda name, data: read_table(name, _decode(name, data), tsv=True),
    ".xlsx": read_workbook,
    ".parquet": read_parquet,
    ".arrow": read_arrow,
    ".feather": read_arrow,
}
_MAPPED = (".parquet", ".arrow", ".feather")
"""These may hold more pictures than fit in memory."""


def file_format(path: Path) -> str | None:
    """The extension that says how to read a file, if it has one: ``.jsonl`` for ``train.JSONL.gz``."""
    suffix = (path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path).suffix.lower()
    return suffix if suffix in _READERS else None


def read_file(path: Path) -> Rows | Splits:
    try:
        data = _mapped(path) if path.suffix.lower() in _MAPPED else path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give a data file, or a hub id such as owner/name.") from None
    if (format := file_format(path)) is None:
        raise InputError(
            f"{path}: unknown format. The name must end in one of {', '.join(_READERS)}, "
            f"and then perhaps in {', '.join(_COMPRESSIONS)}."
        )
    found = _READERS[format](str(path), _unpack(path, data) if path.suffix.lower() in _COMPRESSIONS else data)

    def located(rows: Rows) -> Rows:
        rows.file_folder = str(path.absolute().parent)
        return rows

    if isinstance(found, dict):
        return {split: lambda read=read: located(read()) for split, read in found.items()}  # type: ignore[misc]
    return located(found)


def _mapped(path: Path) -> Any:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else file.read()


def _unpack(path: Path, data: bytes) -> bytes:
    unpacked = io.BytesIO()
    try:
        with _COMPRESSIONS[path.suffix.lower()](io.BytesIO(data)) as file:
            while unpacked.tell() <= MAX_UNPACKED_BYTES and unpacked.write(file.read(1 << 24)):
                pass
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path} is not a whole {path.suffix} file. Write it again. {error}") from None
    if unpacked.tell() > MAX_UNPACKED_BYTES:
        raise InputError(f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES:,} bytes. Use a stream.")
    return unpacked.getvalue()


def _decode(name: str, data: bytes) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: the text is not UTF-8. Save the file again as UTF-8.") from None
