"""What the sandboxes use: each one's time and memory, and the places that they share."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from rlkit.memory import memory_limit

_MOST_AT_ONCE = max(8, os.cpu_count() or 1)
_MOST_SLOWDOWN = 60
"""However busy the machine is, a program is charged for one second in so many."""
_taken: list[int] = []
_freed = threading.Condition()


@contextlib.contextmanager
def place(memory: int) -> Iterator[None]:
    """Wait until a program that may take ``memory`` bytes can run. All together get half of the machine's, at most."""
    room = memory_limit() // 2 - memory
    with _freed:
        _freed.wait_for(lambda: not _taken or (len(_taken) < _MOST_AT_ONCE and sum(_taken) <= room))
        _taken.append(memory)
    try:
        yield
    finally:
        with _freed:
            _taken.remove(memory)
            _freed.notify_all()


class Usage:
    """Of a process and its descendants, as of the latest ``update``.

    Attributes:
        seconds: Processor time, plus the time for which all of them slept. Waiting for a core does not count.
        memory: Bytes.
    """

    def __init__(self, pid: int) -> None:
        self.seconds, self.memory = 0.0, 0
        self._root, self._computed, self._updated = psutil.Process(pid), 0.0, time.monotonic()

    def update(self) -> None:
        computed, awake, self.memory = 0.0, False, 0
        for process in [self._root, *self._root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                computed += sum(process.cpu_times()[:4])
                self.memory += _memory(process)
                states = {psutil.Process(thread.id).status() for thread in process.threads()}
                awake |= not states.isdisjoint({psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP})
        elapsed = time.monotonic() - self._updated
        least = elapsed / _MOST_SLOWDOWN if awake else elapsed
        self.seconds += max(computed - self._computed, least)
        self._computed, self._updated = computed, self._updated + elapsed


def _memory(process: psutil.Process) -> int:
    """Pages that a fork shares count once, and files in memory count too. A process may hide both."""
    try:
        memory = process.memory_full_info().pss
    except psutil.AccessDenied:
        return process.memory_info().rss
    with contextlib.suppress(OSError):
        for file in Path(f"/proc/{process.pid}/fd").iterdir():
            memory += 512 * file.stat().st_blocks if os.readlink(file).startswith("/memfd:") else 0
    return memory
