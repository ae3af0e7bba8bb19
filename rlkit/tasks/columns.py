"""The names that datasets give their columns, and how a name or a dotted path finds its value."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rlkit.errors import InputError
from rlkit.tasks.literals import parsed

PROMPT_COLUMNS = ("prompt", "question", "problem")
CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
INPUT_COLUMNS = ("input", "context")
COMPLETION_COLUMNS = ("completion", "output", "response")
SYSTEM_COLUMNS = ("system", "system_prompt")
ANSWER_COLUMNS = ("answer", "solution", "ground_truth")
TEXT_COLUMNS = (
    *PROMPT_COLUMNS,
    *CONVERSATION_COLUMNS,
    *INPUT_COLUMNS,
    *COMPLETION_COLUMNS,
    *SYSTEM_COLUMNS,
    *("instruction", "text", "chosen", "rejected"),
)
"""The model reads these, so text in them is never taken for a number or a list."""


def folded(name: Any) -> str:
    """A name apart from letter case and spaces."""
    return "_".join(str(name).casefold().split())


def has_usual_name(names: Iterable[str]) -> bool:
    return any(len(name) < 40 and folded(name) in TEXT_COLUMNS for name in names)


def match(wanted: str, names: Sequence[str]) -> str | None:
    """The name that is ``wanted``, if need be apart from letter case and spaces."""
    if wanted in names:
        return wanted
    found = [name for name in names if folded(name) == folded(wanted)]
    if len(found) > 1:
        raise InputError(f'"{wanted}" could be any of the columns {listed(found)}. Rename one.')
    return found[0] if found else None


def first_match(wanted: Iterable[str], names: Sequence[str]) -> str | None:
    return next((name for candidate in wanted if (name := match(candidate, names)) is not None), None)


def nested(column: str, path: Sequence[str], row: Mapping[str, Any]) -> Any:
    """The value under a column's keys and list indices, or ``None``. JSON text on the way is opened."""
    value = row.get(column)
    for key in path:
        value = parsed(value)
        if isinstance(value, Mapping):
            value = value.get(key)
        elif isinstance(value, list | tuple) and key.removeprefix("-").isdecimal():
            value = value[int(key)] if -len(value) <= int(key) < len(value) else None
        else:
            return None
    return value


def listed(names: Sequence[str]) -> str:
    return ", ".join(f"{name!s:.60}" for name in names[:30]) or "none"
