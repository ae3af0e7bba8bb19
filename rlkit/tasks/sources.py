"""Opens a source of rows: files, a folder, a hub id, a ``datasets`` object, a list or a stream."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlkit.errors import InputError, import_extra
from rlkit.tasks.arrow import read_dataset, read_frame
from rlkit.tasks.columns import listed, match
from rlkit.tasks.folders import HELD_OUT_SPLITS, check_shards, is_saved_dataset, matching, shards
from rlkit.tasks.formats import file_format, read_file
from rlkit.tasks.rows import Rows, Splits, StreamedRows

Source = str | os.PathLike[str] | Iterable[Any] | Callable[[], Iterable[Any]]


def read_rows(source: Source, split: str | None = None) -> Rows | StreamedRows:
    """Read rows of data. A row that is a bare string becomes ``{"prompt": row}``.

    Args:
        source: A JSONL, JSON, CSV, TSV, XLSX, Parquet or Arrow file, perhaps compressed; a glob, a folder, or a list of
            these; a hub id, as ``owner/name`` or ``owner/name:config``; a ``datasets`` object, a data frame or a list;
            or, giving a ``StreamedRows``, any other iterable or a function that returns one.
        split: The part of a source that has several, or a workbook's sheet; by default its only one, or ``train``.
    """
    if isinstance(source, str) and _is_hub_id(source):
        return read_dataset(source, _download(source, split or "train"))
    if _is_paths(source):
        return Rows.joined([read_rows(path, split) for path in source])  # type: ignore[union-attr, misc]
    name, found = _open(source)
    if not isinstance(found, dict):
        if split is not None:
            raise InputError(f'The split "{split}" cannot apply: {name} has no splits.')
        return found
    if (
        key := next(iter(found)) if split is None and len(found) == 1 else match(split or "train", list(found))
    ) is None:
        raise InputError(
            f'{name} has no split "{split or "train"}" (found: {listed(list(found))}). Name one as the split.'
        )
    return found[key]()


def held_out_split(source: Source) -> str | None:
    """The split to evaluate on when none is named: never ``train``, if the source has several."""
    if _is_paths(source):
        return next(filter(None, map(held_out_split, source)), None)  # type: ignore[arg-type]
    if not isinstance(source, str | os.PathLike):
        return None
    if isinstance(source, str) and _is_hub_id(source):
        name, found = source, _download(source, None)
    elif (path := Path(source).expanduser()).is_dir() or (path.exists() and file_format(path) in (".json", ".xlsx")):
        name, found = _open(source)
    else:
        return held_out_split(matching(str(path))) if _is_glob(path) else None
    if not isinstance(found, dict) or len(found) == 1:
        return None
    if not (keys := [key for wanted in HELD_OUT_SPLITS if (key := match(wanted, list(found)))]):
        raise InputError(f"{name} has no held-out split (found: {listed(list(found))}). Name one with --eval_split.")
    return keys[0]


def _is_hub_id(source: str) -> bool:
    looks_like_one = re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", source) and not file_format(Path(source))
    return bool(looks_like_one) and not os.path.exists(source)


def _is_glob(path: Path) -> bool:
    return not os.path.exists(path) and bool(re.search(r"[*?[]", str(path)))


def _is_paths(source: Any) -> bool:
    """Whether a list names files, and not prompts."""
    return isinstance(source, list | tuple) and bool(source) and all(map(_is_path, source))


def _is_path(value: Any) -> bool:
    if not isinstance(value, str):
        return isinstance(value, os.PathLike)
    path = os.path.expanduser(value)
    if file_format(Path(path)):
        return os.path.exists(path) or len(value.split()) == 1
    return os.path.isdir(path) and ("/" in value.strip("/") or is_saved_dataset(Path(path)) or value.endswith("/"))


def _download(source: str, split: str | None) -> Any:
    name, _, config = source.partition(":")
    datasets = import_extra("datasets", "data")
    try:
        return datasets.load_dataset(name, config or None, split=split)
    except Exception as error:
        raise InputError(
            f"{source} is not a file, and did not load from the hub: {error}\nTo name a config, write {name}:CONFIG."
        ) from error


def _open(source: Any) -> tuple[str, Rows | StreamedRows | Splits]:
    if isinstance(source, Mapping):
        return "the data", {split: functools.partial(read_rows, part) for split, part in source.items()}
    if not isinstance(source, str | os.PathLike):
        return "the data", _read_objects(source)
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path):
        return str(path), _open_folder(path)
    if _is_glob(path):
        return str(path), read_rows(matching(str(path)))
    return str(path), read_file(path)


def _open_folder(folder: Path) -> Rows | StreamedRows | Splits:
    if not is_saved_dataset(folder):
        splits = {split: functools.partial(_read_shards, paths) for split, paths in shards(folder).items()}
        return splits[""]() if "" in splits else dict(splits)
    datasets = import_extra("datasets", "data")
    try:
        saved = datasets.load_from_disk(str(folder))
    except Exception as error:
        raise InputError(f"{folder} is not a whole saved dataset. Save it again. {error}") from error
    if isinstance(saved, Mapping):
        return {split: functools.partial(read_dataset, str(folder / split), part) for split, part in saved.items()}
    return read_dataset(str(folder), saved)


def _read_shards(paths: Sequence[Path]) -> Rows | StreamedRows:
    check_shards(list(paths))
    return read_rows(paths)


def _read_objects(source: Any) -> Rows | StreamedRows:
    if isinstance(source, Rows | StreamedRows):
        return source
    if hasattr(source, "to_dict") and hasattr(source, "iloc"):
        return read_frame("the data", source)
    if hasattr(source, "features") and hasattr(source, "iter"):
        return read_dataset("the data", source)
    if isinstance(source, Iterable) and hasattr(source, "__len__"):
        return Rows.of("the data", source)
    if isinstance(source, Iterable) or callable(source):
        return StreamedRows(source)
    raise InputError(f"Cannot read rows from {source!r:.100}. Give a file, a hub id, a list or a stream.")
