"""Rows of data from files, the hub, ``datasets`` objects, lists and streams."""

from __future__ import annotations

import csv
import functools
import hashlib
import io
import itertools
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlkit.errors import InputError, RunError, import_extra

logger = logging.getLogger(__name__)

Row = dict[str, Any]
Source = str | os.PathLike[str] | Iterable[Any] | Callable[[], Iterable[Any]]

MAX_ROW_CHARACTERS = 1 << 24
MAX_DEPTH = 64
MAX_COLUMNS = 4096
MAX_REPLAYED_ROWS = 100_000
"""An iterator cannot start again, so its rows are kept for later epochs, until there are this many."""

PROMPT_COLUMNS = ("prompt", "question", "problem")
_KNOWN_HEADERS = (*PROMPT_COLUMNS, "text")
_TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Shorten or remove it."
_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels. Flatten or remove it."


class Rows:
    """A list of rows that knows where each came from. Every row has every column, as ``None`` where it had none."""

    def __init__(self, name: str, rows: list[Row], lines: Sequence[int] | None = None) -> None:
        if not rows:
            raise InputError(f"{name} has no rows. Give data with at least one.")
        self.name, self._rows, self._lines = name, rows, lines
        self._blank = dict.fromkeys(itertools.chain.from_iterable(rows))
        self.columns = list(self._blank)
        if len(self.columns) > MAX_COLUMNS:
            raise InputError(f"{name} has more than the limit of {MAX_COLUMNS:,} columns. Nest the keys that vary.")

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        return self._blank | self._rows[index]

    def __iter__(self) -> Iterator[Row]:
        return (self._blank | row for row in self._rows)

    def origin(self, index: int) -> str:
        """A row's place, for messages: ``train.jsonl, line 212``."""
        return f"{self.name}, line {self._lines[index]}" if self._lines else _nth(self.name, index)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the values and their order, whatever the file's name and format."""
        digest = hashlib.sha256()
        for start in range(0, len(self), 1024):
            digest.update(json.dumps(self._rows[start : start + 1024], skipkeys=True, default=_stable).encode())
        return digest.hexdigest()[:16]


class Stream:
    """Rows that arrive in order, perhaps without end. ``columns`` are those of the first row."""

    def __init__(self, source: Iterable[Any] | Callable[[], Iterable[Any]], name: str = "the stream") -> None:
        self.name, self._source = name, source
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
        while (index := position % self._length if self._length else position) != self._position:
            if self._iterator is None or index < self._position:
                self._iterator, self._position = iter(self), -1
            if (row := next(self._iterator, None)) is not None:
                self._last, self._position = row, self._position + 1
            elif self._position < 0:
                raise InputError(f"{self.name} has no rows. Give data with at least one.")
            else:
                self._length = self._position + 1
        return dict(self._last)

    def origin(self, position: int) -> str:
        return _nth(self.name, position % self._length if self._length else position)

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


def read_rows(source: Source, split: str | None = None) -> Rows | Stream:
    """Read rows of data. A row that is a bare string becomes ``{"prompt": row}``.

    Args:
        source: A JSONL, JSON, CSV, TSV or Parquet file; a hub id, as ``owner/name`` or ``owner/name:config``; a
            ``datasets`` object, a data frame or a list; or, giving a ``Stream``, any other iterable or a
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
        return _read_file(Path(source).expanduser())
    return source if isinstance(source, Rows | Stream) else _read_objects(source, "the data")


def _is_hub_id(source: str) -> bool:
    path = Path(source)
    looks_like_one = re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", source) and path.suffix.lower() not in _READERS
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


def _read_objects(source: Any, name: str) -> Rows | Stream:
    if hasattr(source, "to_dict") and hasattr(source, "iloc"):
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    elif hasattr(source, "column_names") and hasattr(source, "__len__") and hasattr(source, "iter"):
        batches = source.iter(1000)  # Many times faster than row by row.
        source = [dict(zip(b, values, strict=True)) for b in batches for values in zip(*b.values(), strict=True)]
    if isinstance(source, Iterable) and hasattr(source, "__len__"):
        return Rows(name, [_as_row(row, name, index) for index, row in enumerate(source)])
    if isinstance(source, Iterable) or callable(source):
        return Stream(source)
    raise InputError(f"Cannot read rows from {source!r:.100}. Give a file, a hub id, a list or a stream.")


def _read_file(path: Path) -> Rows:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give a data file, or a hub id such as owner/name.") from None
    if path.suffix.lower() not in _READERS:
        raise InputError(f"{path}: unknown format. The name must end in one of {', '.join(_READERS)}.")
    return _READERS[path.suffix.lower()](str(path), data)


def _decode(name: str, data: bytes) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: the text is not UTF-8. Save the file again as UTF-8.") from None


def _read_json(name: str, data: bytes) -> Rows:
    """One array of rows, or rows one after another: people give both the extension of either."""
    text = _decode(name, data)
    decode, skip = json.JSONDecoder().raw_decode, re.compile(r"[\s,\ufeff]*").match
    rows, lines = [], []
    line, counted, end, in_array = 1, 0, 0, False
    while (start := skip(text, end).end()) < len(text):  # type: ignore[union-attr]
        if text[start] == ("]" if in_array else "[") and (in_array or not end):
            end, in_array = start + 1, not in_array
            continue
        line, counted = line + text.count("\n", counted, start), start
        try:
            row, end = decode(text, start)
        except RecursionError:
            raise InputError(f"{name}, line {line}: {_TOO_DEEP}") from None
        except ValueError as error:
            raise InputError(f"{name}, line {line}: the row is not valid JSON. Mend or remove it. {error}") from None
        if end - start > MAX_ROW_CHARACTERS:
            raise InputError(f"{name}, line {line}: {_TOO_LONG}")
        if type(row) is not dict or text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:
            row = _checked(row, lambda line=line: f"{name}, line {line}")  # type: ignore[misc]
        rows.append(row)
        lines.append(line)
    if in_array:
        raise InputError(f'{name}, line {line}: the array has no closing "]". Was the file cut short?')
    return Rows(name, rows, lines)


def _read_table(name: str, data: bytes) -> Rows:
    """Every cell is text. Titles above the header, empty rows and columns without a name are passed over."""
    text = _decode(name, data)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{name}, line {line}: a NUL character is not text. Remove it, or save the file as UTF-8.")
    if text.lstrip().startswith("```"):  # Pasted with its Markdown fence, whose first line passes as a title.
        text = text.rstrip().removesuffix("```")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    dialect = _dialect(text)
    records = _records(name, text, dialect)
    top = list(itertools.islice(records, 20))
    wide = (i for i, (_, cells) in enumerate(top) if sum(bool(cell.strip()) for cell in cells) > 1)
    known = (i for i, (_, cells) in enumerate(top[:3]) if "".join(cells).strip().lower() in _KNOWN_HEADERS)
    first = next(itertools.chain(wide, known), 0)
    if not top:
        return Rows(name, [])
    if first:
        logger.info("%s: the header is on line %d; what stands above it is taken as a title.", name, top[first][0])
    header = [cell.strip() for cell in top[first][1]]
    if twice := [column for i, column in enumerate(header) if column and column in header[:i]]:
        raise InputError(f'{name}, line {top[first][0]}: two columns are named "{twice[0]}". Rename one.')
    width = max(i for i, column in enumerate(header) if column) + 1
    rows: list[Row] = []
    lines = []
    for line, cells in itertools.chain(top[first + 1 :], records):
        if len(cells) > width and "".join(cells[width:]).strip():
            raise InputError(
                f"{name}, line {line}: {len(cells)} cells under the {width} names on line {top[first][0]}. "
                f"Put double quotes around text that holds {dialect['delimiter']!r}."
            )
        row = dict(zip(header, cells, strict=False))
        row.pop("", None)
        rows.append(row)
        lines.append(line)
    if rows:
        rows[0] = dict.fromkeys(filter(None, header)) | rows[0]
    return Rows(name, rows, lines)


def _dialect(text: str) -> dict[str, Any]:
    """The delimiter and spacing of a table, sniffed in its header alone: prose and LaTeX mislead a sniffer."""
    top = [line for line in text[:65536].split("\n") if line.strip(' \t,;|"')][:5]
    names = [[name.strip(' "').lower() for name in re.split(r"[\t;,|]", line)] for line in top]
    known = [line for line, cells in zip(top, names, strict=True) if set(cells) & set(_KNOWN_HEADERS)]
    wide = [line for line, cells in zip(top, names, strict=True) if sum(map(bool, cells)) > 1]
    header = re.sub("[\"']", "", "".join((known or wide)[:1])[:2000])
    sniffer = csv.Sniffer()
    sniffer.preferred = list("\t;,|")
    try:
        found = sniffer.sniff(header, "\t;,|")
    except csv.Error:
        return {"delimiter": "\0"}  # One column, so commas are text.
    return {"delimiter": found.delimiter, "skipinitialspace": found.skipinitialspace}


def _records(name: str, text: str, dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with the line on which it starts."""
    reader = csv.reader(io.StringIO(text), strict=True, **dialect)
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
        raise InputError(f"{name}, line {line}: {_TOO_LONG if 'limit' in str(error) else advice}") from None


def _read_parquet(name: str, data: bytes) -> Rows:
    arrow, parquet = import_extra("pyarrow", "data"), import_extra("pyarrow.parquet", "data")
    try:
        table = parquet.ParquetFile(arrow.BufferReader(data)).read()
    except (arrow.ArrowException, OSError) as error:
        raise InputError(f"{name} is not a whole Parquet file. Write it again. {error}") from None
    return Rows(name, [_as_row(row, name, index) for index, row in enumerate(table.to_pylist())])


_READERS = {
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".csv": _read_table,
    ".tsv": _read_table,
    ".parquet": _read_parquet,
}


def _nth(name: str, index: int) -> str:
    return f"{name}, row {index + 1}"


def _as_row(value: Any, name: str, index: int) -> Row:
    is_conversation = isinstance(value, list) and value and all(isinstance(x, dict) and "role" in x for x in value)
    return _checked({"prompt": value} if is_conversation else value, lambda: _nth(name, index))


def _checked(value: Any, origin: Callable[[], str]) -> Row:
    """``value`` as a row that is within the limits."""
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
                raise InputError(f"{origin()}: {_TOO_LONG}")
        if not (level := below):
            return row
    raise InputError(f"{origin()}: {_TOO_DEEP}")


def _stable(value: Any) -> Any:
    """A stand-in for a value that is not JSON, the same in every process."""
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
