"""The files of a run. ``docs/runs.md`` describes them. No torch here, so that a used folder is refused at once."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
import secrets
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import yaml

from rlkit import atomic
from rlkit.errors import InputError, RunError

logger = logging.getLogger(__name__)

RUN_VERSION = 1
_LOGS = ("metrics.jsonl", "rollouts.jsonl", "eval.jsonl")
_NAMES = (*_LOGS, "config.yaml", "eval", "checkpoints", "final", "best")


class RunFolder:
    """A run's folder. One process claims it, and only that one writes its logs.

    Args:
        path: By default, a fresh folder under ``runs/``.
        recipe: The name of what is run.
    """

    def __init__(self, path: str | os.PathLike[str] | None, recipe: str = "run") -> None:
        path = path or f"runs/{recipe}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        self.path, self.recipe = Path(path).expanduser().absolute(), recipe
        self.resume_command = f"rlkit resume {shlex.quote(str(self.path))}"
        self._lock = filelock.FileLock(self.path / ".lock", blocking=False, thread_local=False)

    def saved_recipe(self) -> str | None:
        """The recipe of the run that is in the folder, if there is one."""
        path = self.path / "run.json"
        if not path.is_file():
            return None
        try:
            saved = json.loads(path.read_bytes())
            version, recipe = int(saved["version"]), str(saved["recipe"])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged, or is not rlkit's: {error!r}") from None
        if version > RUN_VERSION:
            raise InputError(f"{path} has run format {version}; this rlkit reads up to {RUN_VERSION}. Upgrade rlkit.")
        return recipe

    def check(self, resume: bool) -> None:
        """Raise if a run may not start here. One that failed before its first step leaves the folder free."""
        if not (nearest := next(path for path in (self.path, *self.path.parents) if os.path.lexists(path))).is_dir():
            raise InputError(f"{nearest} is not a folder. Choose another --output_dir.")
        if (saved := self.saved_recipe()) is None:
            if taken := [name for name in _NAMES if (self.path / name).exists()]:
                raise InputError(f"A run would write over {self.path / taken[0]}. Choose another --output_dir.")
            return
        with self._locked():
            pass
        if saved == "eval" and self._has("eval.jsonl"):
            raise InputError(f"{self.path} already holds an evaluation. Choose another --output_dir.")
        if any(map(self._has, ("metrics.jsonl", "checkpoints", "final"))) and not (resume and saved == self.recipe):
            raise InputError(
                f"{self.path} already holds a run of {saved}. Choose another --output_dir, "
                f"or go on with it: {self.resume_command}"
            )

    def claim(self, resume: bool) -> None:
        """Take the folder until ``close``, or until this process dies."""
        self.check(resume)
        with self._locked():
            self._lock.acquire()

    def begin(self, config: str, step: int, evaluated: int) -> None:
        """Write the config (YAML). Drop the logs after ``step``, and evaluations after the step ``evaluated``."""
        if step and self._has("config.yaml"):
            old, new = (yaml.safe_load(x) or {} for x in ((self.path / "config.yaml").read_bytes(), config))
            for key in sorted(new.keys() & old.keys() - {"output_dir"}):
                if old[key] != new[key]:
                    logger.warning("--%s was %r, and is %r from here on.", key, old[key], new[key])
        self.write("run.json", [json.dumps({"version": RUN_VERSION, "recipe": self.recipe}) + "\n"])
        self.write("config.yaml", [config])
        for name in filter(self._has, _LOGS):
            last = evaluated if name == "eval.jsonl" else step
            with (self.path / name).open(encoding="utf-8-sig", errors="replace") as file:
                self.write(name, (line for line in file if _step_of(line) <= last))
        for path in self.path.glob("eval/step-*.jsonl"):
            if (number := path.stem.removeprefix("step-")).isdigit() and int(number) > evaluated:
                path.unlink()

    def close(self) -> None:
        self._lock.release(force=True)

    def write(self, name: str, lines: Iterable[str]) -> None:
        """Replace a file, whole or not at all."""
        with (
            self.writing(name),
            atomic.replacing(self.path / name) as partial,
            partial.open("w", encoding="utf-8") as file,
        ):
            file.writelines(lines)

    def append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        """Add a line of strict JSON for each record. A number that is not finite is ``null``."""
        if not self._lock.is_locked:
            return
        path = self.path / name
        with self.writing(name):
            path.parent.mkdir(exist_ok=True)
            with path.open("a", encoding="utf-8") as file:
                file.write("".join(json.dumps(_finite(record), default=str) + "\n" for record in records))

    def flush(self) -> None:
        """Put the logs on the disk, so that a checkpoint is never ahead of them."""
        for name in filter(self._has, _LOGS):
            atomic.flush(self.path / name)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"Could not write {self.path / name}: {error}. Make room, then run: {self.resume_command}"
            ) from error

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another process is running in {self.path}. Stop it first, or choose another --output_dir."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Choose another --output_dir.") from None
        try:
            yield
        finally:
            self._lock.release()

    def _has(self, name: str) -> bool:
        path = self.path / name
        return any(path.iterdir()) if path.is_dir() else path.exists() and path.stat().st_size > 0


def _step_of(line: str) -> float:
    """Infinite for a line that a crash cut short. Another that cannot be read is kept, for its owner to mend."""
    try:
        return float(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return -math.inf if line.endswith("\n") else math.inf


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
