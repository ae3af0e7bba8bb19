"""The thumbnails that a page's episodes name, each once."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from rlkit.report.logs import Record

_NAME = re.compile(r"thumbnails/[0-9a-f]{1,64}\.webp")
"""A log cannot put any other file into the page."""


def read_thumbnails(folder: Path, groups: Sequence[Record], budget: int) -> tuple[dict[str, str], int]:
    """Data URLs by name, from at most ``budget`` bytes, and how many did not fit. The first groups are served first."""
    found, lacking = {}, 0
    for name in dict.fromkeys(name for group in groups for name in _names(group)):
        if not (_NAME.fullmatch(name) and (path := folder / name).is_file()):
            continue
        if (size := path.stat().st_size) > budget:
            lacking += 1
            continue
        budget -= size
        found[name] = "data:image/webp;base64," + base64.b64encode(path.read_bytes()).decode()
    return found, lacking


def _names(group: Record) -> Iterator[str]:
    own = (holder for episode in group["episodes"] for key in ("prompt", "turns", "calls") for holder in episode[key])
    return (name for holder in (*group["prompt"], *own) for name in holder["pictures"])
