"""Finds the data files of a folder or a glob, and the splits that their names give."""

from __future__ import annotations

import glob
import re
from pathlib import Path

from rlkit.errors import InputError
from rlkit.tasks.columns import listed
from rlkit.tasks.formats import file_format

HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_SPLIT = re.compile(rf"(?<![a-z])(train|{'|'.join(HELD_OUT_SPLITS)})(?:ing|uation|set)?(?![a-z])", re.IGNORECASE)
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "metadata.json")


def matching(pattern: str) -> list[Path]:
    """What a glob matches, in the order of the names."""
    paths = sorted(map(Path, glob.glob(pattern, recursive=True)))
    if not (paths := [path for path in paths if _is_data(path) or is_saved_dataset(path)]):
        raise InputError(f"{pattern} matches no data file.")
    return paths


def is_saved_dataset(path: Path) -> bool:
    """Whether ``save_to_disk`` wrote this folder."""
    return (path / "dataset_dict.json").is_file() or all(
        (path / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def shards(folder: Path) -> dict[str, list[Path]]:
    """A folder's data files, by the split in their paths. Those that name none are under ``""``."""
    found: dict[str, list[Path]] = {}
    for path in sorted(filter(_is_data, folder.rglob("*"))):
        inside = path.relative_to(folder)
        if not any(part.startswith((".", "_")) for part in inside.parts):
            names = _SPLIT.findall(inside.as_posix())
            found.setdefault(names[-1].lower() if names else "", []).append(path)
    if not found:
        raise InputError(f"{folder} has no data files.")
    if "" in found and len(found) > 1:
        raise InputError(f"{found[''][0]} names no split, and other files in {folder} do. Give the files, or a glob.")
    return found


def check_shards(paths: list[Path]) -> None:
    """Files of several formats or folders are likelier to be copies, or other datasets, than shards."""
    if len(kinds := {(path.parent, file_format(path)): path for path in reversed(paths)}) > 1:
        names = listed(sorted(map(str, kinds.values())))
        raise InputError(f"{names} differ in folder or format, so may not be one dataset. Give the files, or a glob.")


def _is_data(path: Path) -> bool:
    return (
        file_format(path) is not None
        and path.name not in _METADATA
        and not path.name.startswith("~$")
        and path.is_file()
    )
