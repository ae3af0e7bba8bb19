"""The programs that an episode runs, none of which outlives it."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from typing import IO, Any

import psutil

_KEPT_BYTES = 2**20


class Processes:
    """Runs programs, each in a process group of its own."""

    def __init__(self) -> None:
        self._running: set[subprocess.Popen[bytes]] = set()
        self._closed = False

    def run(
        self, args: Sequence[Any], input: str, cwd: Any, env: Mapping[str, str]
    ) -> subprocess.CompletedProcess[str]:
        # Files, since a child that is left in the background would hold a pipe open.
        with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            stdin.write(input.encode())
            stdin.seek(0)
            process = subprocess.Popen(
                args, stdin=stdin, stdout=out, stderr=err, cwd=cwd, env=env, start_new_session=True
            )
            try:
                self._running.add(process)
                if not self._closed:
                    process.wait()
            finally:
                _kill(process)
                self._running.discard(process)
            return subprocess.CompletedProcess(args, process.wait(), _tail(out), _tail(err))

    def close(self) -> None:
        """Kill those that are running, and any that is started later."""
        self._closed = True
        for process in list(self._running):
            _kill(process)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Its group, and its descendants in other groups: coding agents start each shell in a new one."""
    descendants = []
    if process.returncode is None:
        with contextlib.suppress(psutil.Error):
            descendants = psutil.Process(process.pid).children(recursive=True)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()


def _tail(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _KEPT_BYTES))
    return file.read(_KEPT_BYTES).decode(errors="replace")
