"""A run's saved states: a folder for each, with checksums. ``docs/runs.md`` gives the format."""

from __future__ import annotations

import hashlib
import json
import logging
import re
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import xxhash
from torch import Tensor
from torch.distributed.tensor import DTensor

from rlkit.atomic import partial_folder, put_in_place
from rlkit.data.storage import load_state, save_state
from rlkit.distributed import ranks
from rlkit.distributed.sharding import Shards
from rlkit.errors import InputError

logger = logging.getLogger(__name__)

CHECKPOINT_VERSION = 2
_FORMAT = ("checkpoint", CHECKPOINT_VERSION)
_STATE, _CHECKSUMS = "state.safetensors", "checksums.json"
_SHARD = "rlkit shard"


class Checkpoints:
    """The folders ``step-N`` under ``path``. All ranks call each method together, on a shared file system.

    Attributes:
        latest: The step of the newest checkpoint that is known to be whole.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.latest: int | None = None
        self._damaged: set[int] = set()

    def folder(self, step: int) -> Path:
        return self.path / f"step-{step}"

    def steps(self) -> list[int]:
        return sorted(int(x[1]) for path in self.path.glob("step-*") if (x := re.fullmatch(r"step-(\d+)", path.name)))

    def save(self, step: int, state: dict[str, Any]) -> None:
        """Write a checkpoint whole, or raise ``OSError`` and leave nothing of it. Each rank writes its own shards."""
        shards: list[Tensor] = []

        def set_aside(value: Any) -> Any:
            if not isinstance(value, DTensor):
                return value
            shards.append(value.to_local())
            return {_SHARD: len(shards) - 1}

        def write() -> dict[str, str]:
            files: dict[str, Any] = {_STATE: rest} if ranks.first() else {}
            files |= {f"shard-{ranks.index()}.safetensors": shards} if shards else {}
            for name, content in files.items():
                save_state(content, partial / name, *_FORMAT)
            return {name: checksum(partial / name) for name in files}

        def finish() -> None:
            (partial / _CHECKSUMS).write_text(json.dumps({name: x for own in sums for name, x in own.items()}))
            put_in_place(partial, self.folder(step))

        rest = _mapped(state, set_aside)
        partial = ranks.on_first(lambda: partial_folder(self.folder(step)))
        try:
            sums = ranks.on_each(write)
            ranks.on_first(finish)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        self.latest = step
        self._damaged.discard(step)

    def prune(self, count: int, also: Collection[int] = (), drop: Collection[int] = ()) -> None:
        """Keep those of the steps ``also`` and the last ``count`` whole checkpoints, which ``drop`` are not among."""
        if ranks.first():
            kept = {*[step for step in self.steps() if step not in {*self._damaged, *drop}][-count:], *also}
            for step in set(self.steps()) - kept:  # Renamed first, so that half of one is never taken for damage.
                self.folder(step).replace(partial_folder(self.folder(step)))
            for leftover in self.path.glob(".step-*"):
                shutil.rmtree(leftover, ignore_errors=True)

    def load(self) -> dict[str, Any] | None:
        """The newest whole state, if any was saved. A sharded tensor comes as ``Shards``, mapped from disk."""
        for step in reversed(ranks.on_first(self.steps)):
            folder = self.folder(step)
            try:
                names = ranks.on_first(lambda: _verified(folder))  # noqa: B023
            except OSError as error:
                logger.warning("The checkpoint %s is damaged, and is passed over: %s", folder, error)
                self._damaged.add(step)
                continue
            self.latest = step
            return _read(folder, names)
        if self._damaged:
            raise InputError(f"Every checkpoint in {self.path} is damaged. Restore one, or start a new run.")
        return None


def _read(folder: Path, names: list[str]) -> dict[str, Any]:
    shards = [load_state(folder / name, *_FORMAT, copy=False) for name in names if name != _STATE]

    def parts(value: Any) -> Any:
        return Shards([own[value[_SHARD]] for own in shards]) if isinstance(value, dict) else value

    return _mapped(load_state(folder / _STATE, *_FORMAT), parts)


def _verified(folder: Path) -> list[str]:
    """The checkpoint's files, the shards in the order of their ranks."""
    try:
        sums = dict(json.loads((folder / _CHECKSUMS).read_bytes()))
    except (ValueError, TypeError):
        sums = {}
    if _STATE not in sums:
        raise OSError(f"{_CHECKSUMS} cannot be read.")
    for name, expected in sums.items():
        if checksum(folder / name) != expected:
            raise OSError(f"{name} does not match its checksum.")
    return list(sums)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply ``change`` to the leaves of nested dicts. The mark of a shard is a leaf."""
    if isinstance(value, dict) and _SHARD not in value:
        return {key: _mapped(item, change) for key, item in value.items()}
    return change(value)
