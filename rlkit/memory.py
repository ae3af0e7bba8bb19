"""How much memory this process may use."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil


def memory_limit(root: Path = Path("/")) -> int:
    """Bytes: the machine's memory, or less under a container's or a job's limit (cgroup v1 or v2)."""
    return min([psutil.virtual_memory().total, *_cgroup_limits(root)])


def _cgroup_limits(root: Path) -> Iterator[int]:
    """The limit of this process's group, and of each above it. A container may see its own group as the top one."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            name, path = "memory.limit_in_bytes" if controllers else "memory.max", Path(group.lstrip("/"))
            for folder in (path, *path.parents):
                with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                    yield int((root / "sys/fs/cgroup" / controllers / folder / name).read_text())
