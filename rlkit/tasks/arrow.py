"""Reads Parquet and Arrow files, datasets and data frames, and undoes what Arrow does to nested values."""

from __future__ import annotations

import bisect
import copy
import functools
import itertools
from collections.abc import Callable, Container, Iterable
from typing import Any

from rlkit.errors import InputError, import_extra
from rlkit.tasks.rows import Row, Rows, StreamedRows
from rlkit.tasks.stored_pictures import ReadRow, left_in_place

_Opened = tuple[Any, Iterable[Any], ReadRow]
"""A file's schema, its rows in batches, and how to read one of them again."""
_CHAT_KEYS = frozenset({"role", "from", "function", "parameters", "arguments"})
"""An object with one of these is a message, a tool's schema or a call."""


def read_parquet(name: str, data: bytes) -> Rows:
    parquet = import_extra("pyarrow.parquet", "data")

    def open_file(buffer: Any) -> _Opened:
        file = parquet.ParquetFile(buffer, pre_buffer=False, buffer_size=1 << 20)
        sizes = (file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))
        starts = [0, *itertools.accumulate(sizes)]

        def read_row(index: int) -> Row:
            group = bisect.bisect_right(starts, index) - 1
            return _row_group(file, group).slice(index - starts[group], 1).to_pylist()[0]

        return file.schema_arrow, file.iter_batches(_batch_size(file.schema_arrow)), read_row

    return _read(name, data, "Parquet", open_file)


@functools.lru_cache(1)
def _row_group(file: Any, group: int) -> Any:
    return file.read_row_group(group)


def read_arrow(name: str, data: bytes) -> Rows:
    """``datasets`` writes Arrow's stream format; pandas and polars write its file format."""
    ipc = import_extra("pyarrow.ipc", "data")
    open_ipc = ipc.open_file if data[:6] == b"ARROW1" else ipc.open_stream

    def open_file(buffer: Any) -> _Opened:
        table = open_ipc(buffer).read_all()
        return table.schema, table.to_batches(_batch_size(table.schema)), lambda i: table.slice(i, 1).to_pylist()[0]

    return _read(name, data, "Arrow", open_file)


def _read(name: str, data: bytes, format: str, open_file: Callable[[Any], _Opened]) -> Rows:
    arrow = import_extra("pyarrow", "data")
    try:
        schema, batches, read_row = open_file(arrow.BufferReader(data))
        rows = _rows(name, (row for batch in batches for row in batch.to_pylist()), schema, read_row)
    except (arrow.ArrowException, OSError) as error:
        raise InputError(f"{name} is not a whole {format} file. Write it again. {error}") from None
    if any(field.type.num_fields for field in schema):
        rows.convert(_unpadded)
    if as_text := [field.name for field in schema if "arrow.json" in str(field.type)]:
        features = import_extra("datasets", "data").Features.from_arrow_schema(
            arrow.schema(map(schema.field, as_text), schema.metadata)
        )
        rows.convert(lambda row: row | features.decode_example({column: row[column] for column in as_text}))
    return rows


def read_dataset(name: str, dataset: Any) -> Rows | StreamedRows:
    """A ``Dataset`` or an ``IterableDataset``."""
    # A Json column keeps each value's own keys, so its nulls are real.
    exact = {column for column, feature in (dataset.features or {}).items() if "Json(" in repr(feature)}
    unpadded = functools.partial(_unpadded, exact=exact)
    if not hasattr(dataset, "__len__"):
        return StreamedRows(functools.partial(map, unpadded, dataset))
    schema = dataset.features.arrow_schema
    if _has_bytes(schema) and dataset.format["type"] is None:
        dataset = copy.deepcopy(dataset)  # It shares the table.
        _keep_encoded(dataset.info.features)
    batches = dataset.iter(_batch_size(schema))  # Many times faster than row by row.
    rows = (dict(zip(b, values, strict=True)) for b in batches for values in zip(*b.values(), strict=True))
    return _rows(name, rows, schema, dataset.__getitem__).convert(unpadded)


def _rows(name: str, rows: Iterable[Row], schema: Any, read_row: ReadRow) -> Rows:
    if _has_bytes(schema):
        rows = (left_in_place(row, read_row, index) for index, row in enumerate(rows))
    return Rows.of(name, rows)


def _has_bytes(schema: Any) -> bool:
    return any("binary" in str(field.type) for field in schema)


def _batch_size(schema: Any) -> int:
    return 32 if _has_bytes(schema) else 1000


def _keep_encoded(feature: Any) -> None:
    """Have each ``Image`` feature give its file's bytes or path, and not a decoded picture."""
    if type(feature).__name__ == "Image":
        feature.decode = False
    elif isinstance(feature, dict):
        for inner in feature.values():
            _keep_encoded(inner)
    elif hasattr(feature, "feature"):
        _keep_encoded(feature.feature)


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
