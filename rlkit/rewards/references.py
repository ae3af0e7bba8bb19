"""The accepted answers that a cell of data holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rlkit.errors import InputError


def references(answer: Any) -> list[str]:
    """Each accepted answer, as text. A cell holds one, a list or an array of them, or verl's ``reward_model``."""
    answer = answer.tolist() if hasattr(answer, "tolist") else answer
    if isinstance(answer, Mapping):
        if "ground_truth" not in answer:
            raise InputError(
                f"The answer is an object, with the keys {list(answer)}. "
                "Name the one that holds it, as in --columns '{column.key: answer}'."
            )
        return references(answer["ground_truth"])
    if isinstance(answer, list | tuple | set | frozenset):
        return [text for item in answer for text in references(item)]
    if answer is None or answer != answer:
        return []
    if isinstance(answer, float):
        answer = int(answer) if answer.is_integer() and abs(answer) < 1e15 else f"{answer:.15g}"
    return [text] if (text := str(answer).strip()) else []
