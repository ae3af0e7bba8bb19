"""Rows of data, in a list or a stream: where each came from, and the limits that they keep to."""

from __future__ import annotations

import bisect
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rlkit.errors import InputError, RunError
from rlkit.tasks.columns import listed
from rlkit.tasks.layouts import is_conversation

Row = dict[str, Any]

MAX_ROW_CHARACTERS = 1 << 24
MAX_DEPTH = 64
MAX_COLUMNS = 4096
MAX_REPLAYED_ROWS = 100_000
"""An iterator cannot start again, so its rows are kept for later epochs, until there are this many."""

TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Shorten or remove it."
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels. Flatten or remove it."


class Rows:
    """A list of rows that knows where each came from. Every row has every column, as ``None`` where it had none."""

    def __init__(self, name: str, rows: list[Row], lines: Sequence[int] | None = None) -> None:
        if not rows:
            raise InputError(f"{name} has no rows. Give data with at least one.")
        self.name, self._rows, self._lines = name, rows, lines
        self.file_folder = ""
        self._parts: list[Rows] = []
        self._starts: list[int] = []
        self._doubts: dict[str, str] = {}
        self._blank = dict.fromkeys(itertools.chain.from_iterable(rows))
        self.columns = list(self._blank)
        if len(self.columns) > MAX_COLUMNS:
            raise InputError(f"{name} has more than the limit of {MAX_COLUMNS:,} columns. Nest the keys that vary.")

    @classmethod
    def of(cls, name: str, values: Iterable[Any]) -> Rows:
        """From mappings, bare prompts or conversations, which are checked."""
        return cls(name, [_as_row(value, name, index) for index, value in enumerate(values)])

    @classmethod
    def joined(cls, parts: Sequence[Rows]) -> Rows:
        """The rows of several files, one after another."""
        if len(parts) == 1:
            return parts[0]
        widest = max(parts, key=lambda part: len(part.columns))
        for part in parts:
            if not set(part.columns) <= set(widest.columns):
                raise InputError(
                    f"{part.name} has the columns {listed(part.columns)}, and {widest.name} has "
                    f"{listed(widest.columns)}. Give them the same names, or use a Mixture."
                )
        rows = cls(f"{parts[0].name} and {len(parts) - 1} more", [row for part in parts for row in part._rows])
        rows._parts, rows._starts = list(parts), [0, *itertools.accumulate(map(len, parts))]
        rows._doubts = {column: doubt for part in reversed(parts) for column, doubt in part._doubts.items()}
        return rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        return self._blank | self._rows[index]

    def __iter__(self) -> Iterator[Row]:
        return (self._blank | row for row in self._rows)

    def origin(self, index: int) -> str:
        """A row's place, for messages: ``train.jsonl, line 212``."""
        if self._parts:
            part = bisect.bisect_right(self._starts, index) - 1
            return self._parts[part].origin(index - self._starts[part])
        return f"{self.name}, line {self._lines[index]}" if self._lines else _nth(self.name, index)

    def folder(self, index: int) -> str:
        """What a row's relative paths start from: the folder of its file, or else the working one."""
        if self._parts:
            part = bisect.bisect_right(self._starts, index) - 1
            return self._parts[part].folder(index - self._starts[part])
        return self.file_folder

    def line(self, index: int) -> int:
        return self._lines[index] if self._lines else index + 1

    def column(self, name: str) -> list[Any]:
        return [row.get(name) for row in self._rows]

    def convert(self, change: Callable[[Row], Row]) -> Rows:
        """Replace each row by what it stands for. The fingerprint stays that of the values as they were stored."""
        _ = self.fingerprint
        self._rows = [change(row) for row in self._rows]
        return self

    def replace(self, column: str, values: Mapping[int, Any]) -> None:
        """The same for some cells of one column, by their rows' indices."""
        for index, value in values.items():
            _ = self.fingerprint
            self._rows[index][column] = as_row({column: value}, functools.partial(self.origin, index))[column]

    def doubt(self, column: str, index: int, why: str) -> None:
        """Note that a cell can be read in two ways."""
        self._doubts.setdefault(column, f'{self.origin(index)}, column "{column}": {why}')

    def check_certain(self, column: str) -> None:
        """Refuse a column that has such a cell."""
        if column in self._doubts:
            raise InputError(self._doubts[column])

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the values and their order, whatever the file's name and format."""
        digest = hashlib.sha256()
        for start in range(0, len(self), 1024):
            digest.update(json.dumps(self._rows[start : start + 1024], skipkeys=True, default=_stable).encode())
        return digest.hexdigest()[:16]


Splits = dict[str, Callable[[], Any]]
"""The parts of a source by name, each read when it is called."""


class StreamedRows:
    """Rows that arrive in order, perhaps without end. ``columns`` are those of the first row."""

    name = "the stream"

    def __init__(self, source: Iterable[Any] | Callable[[], Iterable[Any]]) -> None:
        self._source = source
        self._replay: list[Any] | None = []
        self._iterator: Iterator[Row] | None = None
        self._position, self._last, self._length = -1, Row(), 0
        self.columns = list(self[0])

    def __iter__(self) -> Iterator[Row]:
        """One pass from the start."""
        for index, row in enumerate(self._open()):
            yield _as_row(row, self.name, index)

    def __getitem__(self, position: int) -> Row:
        """The row at ``position``, where a stream that ends starts again. Reading forwards is cheap."""
        while (index := self.index(position)) != self._position:
            if self._iterator is None or index < self._position:
                self._iterator, self._position = iter(self), -1
            if (row := next(self._iterator, None)) is not None:
                self._last, self._position = row, self._position + 1
            elif self._position < 0:
                raise InputError(f"{self.name} has no rows. Give data with at least one.")
            else:
                self._length = self._position + 1
        return dict(self._last)

    def index(self, position: int) -> int:
        """The row's number within one pass, for a position that has been read."""
        return position % self._length if self._length else position

    def origin(self, position: int) -> str:
        return _nth(self.name, self.index(position))

    def folder(self, position: int) -> str:
        return ""

    def _open(self) -> Iterator[Any]:
        if not isinstance(self._source, Iterator):
            yield from self._source if isinstance(self._source, Iterable) else self._source()
            return
        if self._replay is None:
            raise RunError(f"{self.name} cannot start again. Pass the generator function itself, without calling it.")
        for index in itertools.count():
            if self._replay is not None and index < len(self._replay):
                yield self._replay[index]
                continue
            try:
                row = _as_row(next(self._source), self.name, index)
            except StopIteration:
                return
            self._replay = self._replay if index < MAX_REPLAYED_ROWS else None
            if self._replay is not None:
                self._replay.append(row)
            yield row

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self._source, Iterator):
            raise InputError("An iterator cannot go to another process. Pass the generator function, not its result.")
        return self.__dict__ | {"_iterator": None, "_position": -1}


def _nth(name: str, index: int) -> str:
    return f"{name}, row {index + 1}"


def _as_row(value: Any, name: str, index: int) -> Row:
    return as_row(value, lambda: _nth(name, index))


def as_row(value: Any, origin: Callable[[], str]) -> Row:
    """``value`` as a row that is within the limits."""
    if is_conversation(value):
        value = {"prompt": value}
    if not isinstance(value, dict | str | Mapping):
        raise InputError(f'{origin()}: a row must be an object such as {{"prompt": ...}}, not {value!r:.80}.')
    row = {"prompt": value} if isinstance(value, str) else dict(value)
    level, size = list(row.values()), 0
    for _ in range(MAX_DEPTH):
        below: list[Any] = []
        for item in level:
            if isinstance(item, str):
                size += len(item)
            elif isinstance(item, (dict, list, tuple)):
                size += len(item)
                below += item.values() if isinstance(item, dict) else item
            if size > MAX_ROW_CHARACTERS:
                raise InputError(f"{origin()}: {TOO_LONG}")
        if not (level := below):
            return row
    raise InputError(f"{origin()}: {TOO_DEEP}")


def _stable(value: Any) -> Any:
    """A stand-in for a value that is not JSON, the same in every process."""
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
