"""The reward for code that passes its unit tests."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rlkit import background
from rlkit.envs.tools.sandbox import Sandbox
from rlkit.rewards import threadsafe
from rlkit.rewards.text import replies

_FENCED = re.compile(r"^[ \t]*```(\w*)[ \t\r]*\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)


def unit_test_reward(sandbox: Sandbox) -> Callable[..., list[float]]:
    """A reward of 1 if the reply's code passes the ``tests`` column, a program of assertions; else 0."""
    sandbox.check_ready()
    runner = Path(__file__).with_name("unit_test_runner.py").read_text("utf-8")

    def score(reply: str, tests: str) -> float:
        return float(sandbox.run(runner, stdin=json.dumps([_code(reply), tests])).failure is None)

    @threadsafe
    def passes_tests(completions: Sequence[Any], tests: Sequence[str]) -> list[float]:
        with background.off_the_clock(), ThreadPoolExecutor() as pool:  # Each program has the sandbox's limit.
            return list(pool.map(score, replies(completions), tests))

    return passes_tests


def _code(reply: str) -> str:
    """The last Python block that defines a function, since examples of use often follow it; else the whole reply."""
    blocks = [code for language, code in _FENCED.findall(reply) if language.lower() in ("", "py", "python", "python3")]
    return textwrap.dedent(([code for code in blocks if "def " in code] or blocks or [reply])[-1])
