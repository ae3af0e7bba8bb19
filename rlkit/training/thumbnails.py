"""The pictures of logged episodes, each stored once in the run's folder, and small."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rlkit import atomic
from rlkit.pictures import Picture
from rlkit.run_folder import RunFolder

_SIDE = 256


def with_file_names(value: Any, found: dict[str, Picture]) -> Any:
    """A copy of nested lists and dicts, with the name of its thumbnail for each picture. ``found`` gets those."""
    if isinstance(value, Picture):
        found[name := f"thumbnails/{value.digest.hex()[:20]}.webp"] = value
        return name
    if isinstance(value, dict):
        return {key: with_file_names(item, found) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [with_file_names(item, found) for item in value]
    return value


def write_thumbnails(folder: RunFolder, pictures: Mapping[str, Picture]) -> None:
    for name, picture in pictures.items():
        if (path := folder.path / name).exists():
            continue
        image = picture.image()
        image.thumbnail((_SIDE, _SIDE))
        with folder.writing(name):
            path.parent.mkdir(exist_ok=True)
            with atomic.replacing(path) as partial:
                image.save(partial, "WEBP", quality=70)
