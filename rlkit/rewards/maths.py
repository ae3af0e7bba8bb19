"""The reward for a right final answer to a maths problem."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from rlkit.background import threadsafe
from rlkit.rewards.comparison import bare, same_answer
from rlkit.rewards.final_answer import final_answers, marked_answers
from rlkit.rewards.notation import in_ascii
from rlkit.rewards.numbers import same_plain_number
from rlkit.rewards.references import references
from rlkit.rewards.text import Completion, replies

MAX_CANDIDATES = 20

_SENTENCE = re.compile(r"(?: [a-z]{2,}){2} .*\.$")


@threadsafe
def math_answer(completions: Sequence[Completion], answer: Sequence[Any], **kwargs: Any) -> list[float | None]:
    """1 for a completion whose final answer, outside any reasoning block, equals ``answer``; else 0.

    Args:
        completions: Texts, or lists of messages.
        answer: Per completion: a number, LaTeX, a worked solution that marks its result, or a list of
            accepted answers. An empty one gives ``None``.
    """
    scores: list[float | None] = []
    for reply, accepted in zip(replies(completions, kwargs.get("prompts")), map(references, answer), strict=True):
        candidates = list(dict.fromkeys(map(bare, final_answers(reply))))
        scores.append(float(any(_is_right(candidates, _result(gold)) for gold in accepted)) if accepted else None)
    return scores


def _result(solution: str) -> str:
    solution = in_ascii(solution)
    if "####" in solution and "\\boxed" not in solution:
        return bare(solution.rpartition("####")[2])
    answers = final_answers(solution) if _SENTENCE.search(solution) else marked_answers(solution) or [solution]
    return ", ".join(dict.fromkeys(map(bare, answers)))


def _is_right(candidates: list[str], gold: str) -> bool:
    """Several candidates are right only if each one is, or if together they are the list that was asked for."""
    if not 0 < len(candidates) <= MAX_CANDIDATES:
        return False
    if all(same_answer(candidate, gold) for candidate in candidates):
        return True
    return len(candidates) > 1 and same_plain_number(gold, gold) is None and same_answer(", ".join(candidates), gold)
