"""Opens a source of rows: a file, a hub id, a ``datasets`` object, a list or a stream."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from rlkit.errors import InputError, import_extra
from rlkit.tasks.formats import READERS, read_file
from rlkit.tasks.rows import Rows, StreamedRows

Source = str | os.PathLike[str] | Iterable[Any] | Callable[[], Iterable[Any]]


def read_rows(source: Source, split: str | None = None) -> Rows | StreamedRows:
    """Read rows of data. A row that is a bare string becomes ``{"prompt": row}``.

    Args:
        source: A JSONL, JSON, CSV, TSV or Parquet file; a hub id, as ``owner/name`` or ``owner/name:config``; a
            ``datasets`` object, a data frame or a list; or, giving a ``StreamedRows``, any other iterable or a
            function that returns one.
        split: The part of a hub dataset or a ``DatasetDict``; ``train`` by default.
    """
    if isinstance(source, str) and _is_hub_id(source):
        return _read_objects(_download(source, split or "train"), source)
    if isinstance(source, Mapping):
        split = split or "train"
        if split not in source:
            raise InputError(f'The data has no split "{split}" (found: {", ".join(source)}). Name one, or pass rows.')
        return read_rows(source[split])
    if split is not None:
        raise InputError(f'The split "{split}" cannot apply: only hub datasets and DatasetDicts have splits.')
    if isinstance(source, str | os.PathLike):
        return read_file(Path(source).expanduser())
    return source if isinstance(source, Rows | StreamedRows) else _read_objects(source, "the data")


def _is_hub_id(source: str) -> bool:
    path = Path(source)
    looks_like_one = re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", source) and path.suffix.lower() not in READERS
    return bool(looks_like_one) and not path.exists()


def _download(source: str, split: str) -> Any:
    name, _, config = source.partition(":")
    datasets = import_extra("datasets", "data")
    try:
        return datasets.load_dataset(name, config or None, split=split)
    except Exception as error:
        raise InputError(
            f"{source} is not a file, and did not load from the hub: {error}\nTo name a config, write {name}:CONFIG."
        ) from error


def _read_objects(source: Any, name: str) -> Rows | StreamedRows:
    if hasattr(source, "to_dict") and hasattr(source, "iloc"):
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    elif hasattr(source, "column_names") and hasattr(source, "__len__") and hasattr(source, "iter"):
        batches = source.iter(1000)  # Many times faster than row by row.
        source = [dict(zip(b, values, strict=True)) for b in batches for values in zip(*b.values(), strict=True)]
    if isinstance(source, Iterable) and hasattr(source, "__len__"):
        return Rows.of(name, source)
    if isinstance(source, Iterable) or callable(source):
        return StreamedRows(source)
    raise InputError(f"Cannot read rows from {source!r:.100}. Give a file, a hub id, a list or a stream.")
