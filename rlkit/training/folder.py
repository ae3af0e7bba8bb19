"""The files of a run. ``docs/runs.md`` describes them."""

from __future__ import annotations

import json
import math
import os
import secrets
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rlkit.errors import InputError

RUN_VERSION = 1


class RunFolder:
    """Claims a folder for a new run, and appends to its logs.

    Args:
        path: By default, a fresh folder under ``runs/``.
        recipe: The name of what is run.
        config: The resolved config, as YAML.
    """

    def __init__(self, path: str | os.PathLike[str] | None, recipe: str, config: str) -> None:
        self.path = Path(path or f"runs/{recipe}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}").absolute()
        if (self.path / "metrics.jsonl").exists():
            raise InputError(f"{self.path} already holds a run. Choose another --output_dir.")
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / "run.json").write_text(json.dumps({"version": RUN_VERSION, "recipe": recipe}) + "\n")
        (self.path / "config.yaml").write_text(config, "utf-8")

    def append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        """Add a line of strict JSON for each record, and flush. A number that is not finite is ``null``."""
        path = self.path / name
        path.parent.mkdir(exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.write("".join(json.dumps(_finite(record), default=str) + "\n" for record in records))


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
