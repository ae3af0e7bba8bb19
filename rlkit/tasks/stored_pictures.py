"""Leaves the pictures of Parquet files and datasets where they are, until their row is drawn."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import xxhash

from rlkit.pictures import is_picture_file

ReadRow = Callable[[int], dict[str, Any]]


class StoredPicture:
    """Stands for the bytes under ``keys`` in row ``index``. Its ``repr`` follows their content."""

    __slots__ = ("_digest", "_index", "_keys", "_read_row")

    def __init__(self, data: bytes, read_row: ReadRow, index: int, keys: tuple[Any, ...]) -> None:
        self._digest, self._read_row, self._index, self._keys = xxhash.xxh64_intdigest(data), read_row, index, keys

    def __bytes__(self) -> bytes:
        return functools.reduce(operator.getitem, self._keys, self._read_row(self._index))  # type: ignore[return-value]

    def __deepcopy__(self, memo: Any) -> StoredPicture:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(self),)

    def __repr__(self) -> str:
        return f"<stored picture {self._digest:x}>"


def left_in_place(value: Any, read_row: ReadRow, index: int, keys: tuple[Any, ...] = ()) -> Any:
    """A row in which a ``StoredPicture`` stands for the bytes of each picture."""
    if isinstance(value, dict):
        return {key: left_in_place(item, read_row, index, (*keys, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [left_in_place(item, read_row, index, (*keys, i)) for i, item in enumerate(value)]
    return StoredPicture(value, read_row, index, keys) if isinstance(value, bytes) and is_picture_file(value) else value
