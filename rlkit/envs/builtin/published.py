"""Tasks on published datasets, or on your own files of the same kind."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rlkit.envs.builtin.unit_tests import unit_test_reward
from rlkit.envs.tools.sandbox import Sandbox
from rlkit.errors import InputError
from rlkit.rewards import math_answer
from rlkit.tasks.columns import ANSWER_COLUMNS, PROMPT_COLUMNS, folded
from rlkit.tasks.rows import Row, Rows
from rlkit.tasks.sources import Source, held_out_split, read_rows
from rlkit.tasks.splits import as_tasks, held_out, is_train
from rlkit.tasks.tasks import Tasks

_BOXED = "Reason step by step, and put the final answer in \\boxed{}."
_QUESTION = (*PROMPT_COLUMNS, "text")


def gsm8k(split: str = "train", seed: int = 0, *, data: Source | None = None, eval_data: Source | None = None) -> Tasks:
    """Grade-school word problems (Cobbe et al., 2021)."""
    return _maths(_read("openai/gsm8k:main", split, data, eval_data), split, seed)


def math(split: str = "train", seed: int = 0, *, data: Source | None = None, eval_data: Source | None = None) -> Tasks:
    """Competition problems from MATH (Hendrycks et al., 2021)."""
    return _maths(_read("DigitalLearningGmbH/MATH-lighteval", split, data, eval_data), split, seed)


def code(
    split: str = "train",
    seed: int = 0,
    *,
    data: Source | None = None,
    eval_data: Source | None = None,
    timeout: float = 10.0,
) -> Tasks:
    """Python functions against unit tests, by default those of MBPP (Austin et al., 2021).

    ``tests`` is a program, or a list of assertions. Of a list of several, the prompt shows the first.
    """
    reward = unit_test_reward(Sandbox(timeout=timeout))
    rows = []
    for origin, row in _read("google-research-datasets/mbpp:full", split, data, eval_data):
        prompt, tests = _cell(origin, row, _QUESTION), _cell(origin, row, ("tests", "test_list"))
        tests = [tests] if isinstance(tests, str) else tests
        try:
            program = "\n".join([row.get("test_setup_code") or "", *tests])
            compile(program, "tests", "exec")
        except (SyntaxError, TypeError) as error:
            raise InputError(f"{origin}: the tests are not Python source ({error}). Mend or remove the row.") from None
        if len(tests) > 1 and isinstance(prompt, str):
            prompt += f"\nIt must pass this test, among others:\n{tests[0]}"
        rows.append({"prompt": prompt, "tests": program})
    return as_tasks(rows, split, seed, rewards=[reward], system_prompt="Reply with one block of Python code.")


def _maths(found: Sequence[tuple[str, Row]], split: str, seed: int) -> Tasks:
    rows = [
        {"prompt": _cell(origin, row, _QUESTION), "answer": _cell(origin, row, ("answer", "solution"))}
        for origin, row in found
    ]
    return as_tasks(rows, split, seed, rewards=[math_answer], system_prompt=_BOXED)


def _read(hub_id: str, split: str, data: Source | None, eval_data: Source | None) -> list[tuple[str, Row]]:
    """A split's rows, each with its origin. ``data`` without ``eval_data`` is divided between the splits."""
    own = eval_data if eval_data is not None and not is_train(split) else data
    if own is None:
        rows = read_rows(hub_id, "train" if is_train(split) else "test")
    else:
        rows = read_rows(own, None if is_train(split) or eval_data is None else held_out_split(own))
    if not isinstance(rows, Rows):
        raise InputError("A built-in task takes a file or a list, not a stream. Give the stream to Tasks instead.")
    for column in rows.columns:
        if folded(column) in ANSWER_COLUMNS:
            rows.check_certain(column)
    found = [(rows.origin(index), row) for index, row in enumerate(rows)]
    if data is not None and eval_data is None:
        found = [(at, row) for at, row in found if held_out(_cell(at, row, _QUESTION)) != is_train(split)]
        if not found:
            raise InputError(f"{rows.name} has too few rows to give a {split} split. Add rows, or pass eval_data.")
    return found


def _cell(origin: str, row: Row, names: Sequence[str]) -> Any:
    cells = {str(column).strip().lower(): value for column, value in row.items()}
    for name in names:
        value = cells.get(name)
        if (value.strip() if isinstance(value, str) else value) not in (None, "", []):
            return value
    raise InputError(f"{origin}: no value for {' or '.join(names)} (columns: {', '.join(cells)}). Add or rename one.")
