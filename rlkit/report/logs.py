"""Reads the JSON Lines files of a run, which may be growing, or cut off by a crash."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Record = dict[str, Any]


class Log:
    """One file. A missing one is empty.

    Attributes:
        damaged: The numbers of the lines that could not be read. A last line that is still being written is not one.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damaged: set[int] = set()

    def lines(self) -> Iterator[tuple[int, int, bytes]]:
        """The number, the offset and the bytes of each line that is not blank."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            offset = 0
            for number, line in enumerate(file, 1):
                if not line.isspace():
                    yield number, offset, line
                offset += len(line)

    def parse(self, number: int, line: bytes, *, needs_step: bool = True) -> Record | None:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict) and (not needs_step or is_number(record.get("step"))):
            return record
        if b"\n" in line or b"\r" in line:  # With neither, it is still being written.
            self.damaged.add(number)
        return None

    def steps(self) -> list[Record]:
        """A record for each step, in order. Where a step was logged again, the later values count."""
        steps: dict[float, Record] = {}
        for number, _, line in self.lines():
            if record := self.parse(number, line):
                steps.setdefault(record["step"], {}).update(record)
        return [steps[step] for step in sorted(steps)]


def is_number(value: Any) -> bool:
    """Finite, and not a bool."""
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def number_or_none(value: Any) -> float | None:
    return value if is_number(value) else None


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
