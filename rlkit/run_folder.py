"""The files of a run. ``docs/runs.md`` describes them. No torch here, so that a used folder is refused at once."""

from __future__ import annotations

import contextlib
import itertools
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
from rlkit.redaction import without_secrets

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
        self._held: int | None = None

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
            self._held = os.open(self.path, os.O_RDONLY)
            for name in ("final", "best"):
                atomic.recover(self.path / name)

    def check_present(self) -> None:
        """Raise if the claimed folder has been deleted, emptied or moved, also if another has taken its name."""
        if self._held is not None and not (
            (self.path / "run.json").exists() and os.path.samestat(os.fstat(self._held), self.path.stat())
        ):
            raise RunError(
                f"The run's folder {self.path} has gone, so the run stops. If it was moved, resume it where it now is."
            )

    def saved_config(self) -> dict[str, Any]:
        return (yaml.safe_load((self.path / "config.yaml").read_bytes()) if self._has("config.yaml") else None) or {}

    def saved_inputs(self) -> dict[str, Any] | None:
        """The digests that ``begin`` was given."""
        return json.loads((self.path / "run.json").read_bytes()).get("inputs") if self._has("run.json") else None

    def read(self, name: str) -> list[dict[str, Any]]:
        """The whole lines of a log."""
        return [json.loads(line) for line in self._lines(name) if math.isfinite(_step_of(line))]

    def begin(self, config: str, step: int, evaluated: int, inputs: Mapping[str, Any] | None = None) -> None:
        """Write the config (YAML), and the digests of the run's inputs.

        The logs after ``step``, and evaluations after the step ``evaluated``, move to a new folder in ``dropped/``.
        """
        old, new = self.saved_config() if step else {}, yaml.safe_load(config) or {}
        for key in sorted(new.keys() & old.keys() - {"output_dir"}):
            if old[key] != new[key]:
                shown = (without_secrets(values)[key] for values in (old, new))
                logger.warning("--%s was %r, and is %r from here on.", key, *shown)
        self.describe(inputs or {})
        # It is the one file that keeps secrets, which resuming needs.
        self.write("config.yaml", [config], private=without_secrets(new) != new)

        dropped = next(name for i in itertools.count(1) if not (self.path / (name := f"dropped/{i}")).exists())
        for name in filter(self._has, _LOGS):
            last = evaluated if name == "eval.jsonl" else step
            if any(_step_of(line) > last for line in self._lines(name)):
                self.write(f"{dropped}/{name}", (line for line in self._lines(name) if _step_of(line) > last))
            self.write(name, (line for line in self._lines(name) if _step_of(line) <= last))
        for path in list(self.path.glob("eval/step-*.jsonl")):
            if (number := path.stem.removeprefix("step-")).isdigit() and int(number) > evaluated:
                (self.path / dropped / "eval").mkdir(parents=True, exist_ok=True)
                path.rename(self.path / dropped / "eval" / path.name)
        if (self.path / dropped).exists():
            logger.warning("What was logged after step %d has moved to %s.", step, self.path / dropped)

    def describe(self, inputs: Mapping[str, Any]) -> None:
        """Write ``run.json``."""
        self.write("run.json", [json.dumps({"version": RUN_VERSION, "recipe": self.recipe, "inputs": inputs}) + "\n"])

    def close(self) -> None:
        if self._held is not None:
            os.close(self._held)
            self._held = None
        self._lock.release(force=True)

    def write(self, name: str, lines: Iterable[str], private: bool = False) -> None:
        """Replace a file, whole or not at all. Only its owner can read a ``private`` one."""
        with self.writing(name):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            with atomic.replacing(self.path / name) as partial:
                partial.touch(0o600 if private else 0o666)
                with partial.open("w", encoding="utf-8") as file:
                    file.writelines(lines)

    def append(self, name: str, text: str) -> None:
        """Add what ``json_lines`` gave to a log."""
        if not self._lock.is_locked:
            return
        self.check_present()
        path = self.path / name
        with self.writing(name):
            path.parent.mkdir(exist_ok=True)
            with path.open("a", encoding="utf-8") as file:
                file.write(text)

    def flush(self) -> None:
        """Put the logs on the disk, so that a checkpoint is never ahead of them. A broken log must not cost one."""
        for name in _LOGS:
            with contextlib.suppress(OSError):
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

    def _lines(self, name: str) -> Iterator[str]:
        if self._has(name):
            with (self.path / name).open(encoding="utf-8-sig", errors="replace") as file:
                yield from file

    def _has(self, name: str) -> bool:
        path = self.path / name
        return any(path.iterdir()) if path.is_dir() else path.exists() and path.stat().st_size > 0


def json_lines(records: Iterable[Mapping[str, Any]]) -> str:
    """A line of strict JSON for each record. A number that is not finite is ``null``."""
    return "".join(json.dumps(_finite(record), default=str) + "\n" for record in records)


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
