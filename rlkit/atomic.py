"""Files and folders that are replaced whole or not at all, even if the machine fails."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a file to write. It becomes ``target`` if the block ends without an error."""
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def partial_folder(target: Path) -> Path:
    """An empty folder in which to make what ``put_in_place`` will turn into ``target``."""
    partial = target.with_name(f".{target.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    return partial


def put_in_place(partial: Path, target: Path) -> None:
    """Two renames: ``target`` is the old folder, for an instant absent, or the new one, but never a part of one."""
    for path in (*partial.rglob("*"), partial):
        if not path.is_symlink():
            flush(path)
    old = _set_aside(target)
    shutil.rmtree(old, ignore_errors=True)
    if target.exists():
        target.rename(old)
    partial.rename(target)
    flush(target.parent)
    shutil.rmtree(old, ignore_errors=True)


def recover(target: Path) -> None:
    """Put the old folder back, if a crash fell between the two renames of ``put_in_place``."""
    if not target.exists() and _set_aside(target).exists():
        _set_aside(target).rename(target)


def flush(path: Path) -> None:
    """Put a file, or a folder's list of names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _set_aside(target: Path) -> Path:
    return target.with_name(f".{target.name}.old")
