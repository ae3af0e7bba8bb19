"""Runs symbolic comparisons in child processes, where one that never ends can be stopped from any thread.

The children are plain subprocesses: ``multiprocessing`` would import the user's script again.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import os
import queue
import signal
import subprocess
import sys

from rlkit.errors import RunError

PROCESSES = min(4, max(1, (os.cpu_count() or 1) // 2))


class _Grader:
    """One child, started on first use. It ends by itself when its input closes, so also if this process is killed."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None

    def ask(self, candidate: str, gold: str) -> bool:
        if self.process is None or self.process.poll() is not None:
            self.stop()
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "rlkit.rewards.symbolic"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,
                bufsize=0,
            )
        assert self.process.stdin and self.process.stdout
        try:
            self.process.stdin.write(json.dumps([candidate, gold]).encode() + b"\n")
            if not (verdict := self.process.stdout.read(1)):
                raise RunError("The maths grader stopped; its error is above. Check: pip install math-verify")
        except BaseException:
            self.stop()  # Or the verdict on this pair would be read as that on the next.
            raise
        return verdict == b"1"

    def stop(self) -> None:
        if process := self.process:
            self.process = None
            with process, contextlib.suppress(ProcessLookupError):
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)


_graders: list[_Grader] = []
_idle: queue.LifoQueue[_Grader]


def _reset() -> None:
    """Start with no children. A forked process must not share its parent's."""
    global _idle
    _graders[:] = [_Grader() for _ in range(PROCESSES)]
    _idle = queue.LifoQueue()
    for grader in _graders:
        _idle.put(grader)


@atexit.register
def _stop() -> None:
    for grader in _graders:
        grader.stop()


_reset()
if hasattr(os, "fork"):  # Windows has no grader, but can use the other rewards.
    os.register_at_fork(after_in_child=_reset)


@functools.lru_cache(maxsize=4096)
def equivalent(candidate: str, gold: str) -> bool:
    """Whether two pieces of LaTeX have the same value. False if that cannot be shown within the limits."""
    grader = _idle.get()
    try:
        return grader.ask(candidate, gold)
    finally:
        _idle.put(grader)
