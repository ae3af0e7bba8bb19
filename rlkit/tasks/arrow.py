"""Reads Parquet and Arrow files, datasets and data frames, and undoes what Arrow does to nested values."""

from __future__ import annotations

import functools
from collections.abc import Container
from typing import Any

from rlkit.errors import InputError, import_extra
from rlkit.tasks.rows import Row, Rows, StreamedRows

_CHAT_KEYS = frozenset({"role", "from", "function", "parameters", "arguments"})
"""An object with one of these is a message, a tool's schema or a call."""


def read_parquet(name: str, data: bytes) -> Rows:
    parquet = import_extra("pyarrow.parquet", "data")
    return _read(name, data, "Parquet", lambda file: parquet.ParquetFile(file).read())


def read_arrow(name: str, data: bytes) -> Rows:
    """``datasets`` writes Arrow's stream format; pandas and polars write its file format."""
    ipc = import_extra("pyarrow.ipc", "data")
    open_ipc = ipc.open_file if data.startswith(b"ARROW1") else ipc.open_stream
    return _read(name, data, "Arrow", lambda file: open_ipc(file).read_all())


def _read(name: str, data: bytes, format: str, read: Any) -> Rows:
    arrow = import_extra("pyarrow", "data")
    try:
        table = read(arrow.BufferReader(data))
    except (arrow.ArrowException, OSError) as error:
        raise InputError(f"{name} is not a whole {format} file. Write it again. {error}") from None
    rows = Rows.of(name, table.to_pylist())
    if any(field.type.num_fields for field in table.schema):
        rows.convert(_unpadded)
    if as_text := [field.name for field in table.schema if "arrow.json" in str(field.type)]:
        features = import_extra("datasets", "data").Features.from_arrow_schema(table.select(as_text).schema)
        rows.convert(lambda row: row | features.decode_example({column: row[column] for column in as_text}))
    return rows


def read_dataset(name: str, dataset: Any) -> Rows | StreamedRows:
    """A ``Dataset`` or an ``IterableDataset``."""
    # A Json column keeps each value's own keys, so its nulls are real.
    exact = {column for column, feature in (dataset.features or {}).items() if "Json(" in repr(feature)}
    unpadded = functools.partial(_unpadded, exact=exact)
    if not hasattr(dataset, "__len__"):
        return StreamedRows(functools.partial(map, unpadded, dataset))
    batches = dataset.iter(1000)  # Many times faster than row by row.
    rows = (dict(zip(b, values, strict=True)) for b in batches for values in zip(*b.values(), strict=True))
    return Rows.of(name, rows).convert(unpadded)


def read_frame(name: str, frame: Any) -> Rows:
    """pandas holds the lists of a Parquet file as NumPy arrays."""
    rows = Rows.of(name, frame.astype(object).where(frame.notna(), None).to_dict("records"))
    return rows.convert(lambda row: _unpadded(_with_lists(row)))


def _with_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    if getattr(value, "ndim", None) == 1 and hasattr(value, "tolist"):
        return [_with_lists(item) for item in value.tolist()]
    return value


def _unpadded(row: Row, exact: Container[str] = ()) -> Row:
    """Arrow gives each object the keys of all in its column, as nulls, and a chat template would write those out.

    Other objects keep them: a reward may count on finding every key.
    """
    return row | {column: _without_nulls(v) for column, v in row.items() if _is_chat(v) and column not in exact}


def _is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and not _CHAT_KEYS.isdisjoint(first)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        kept = "content" if "role" in value else None
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key == kept}
    return value
