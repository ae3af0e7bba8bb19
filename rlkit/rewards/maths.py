"""The reward for a right final answer to a maths problem."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from rlkit.rewards.final_answer import final_answers, marked_answers
from rlkit.rewards.grader import equivalent
from rlkit.rewards.numbers import same_plain_number
from rlkit.rewards.references import references
from rlkit.rewards.reward import threadsafe
from rlkit.rewards.text import Completion, replies

MAX_ANSWER_CHARACTERS = 1_000
MAX_CANDIDATES = 20

_WRAPPED = re.compile(r"\$+([^$]+)\$+|\\\((.+)\\\)|\\\[(.+)\\\]|\\(?:text|textbf|mathbf|mathrm)\{([^{}]+)\}", re.DOTALL)
_SENTENCE = re.compile(r"(?: [a-z]{2,}){2} .*\.$")
_SPACE = re.compile(r"\\q?quad|\\[ ;:]|~|\s")
_HIDDEN_NUMBER = re.compile(r"\\(?:text\w*|math(?:rm|bf|it)|mbox)\s*\{[^{}]*\d")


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
        candidates = list(dict.fromkeys(map(_bare, final_answers(reply))))
        scores.append(float(any(_is_right(candidates, _result(gold)) for gold in accepted)) if accepted else None)
    return scores


def _result(solution: str) -> str:
    solution = solution.replace("−", "-")
    if "####" in solution and "\\boxed" not in solution:
        return _bare(solution.rpartition("####")[2])
    answers = final_answers(solution) if _SENTENCE.search(solution) else marked_answers(solution) or [solution]
    return ", ".join(dict.fromkeys(map(_bare, answers)))


def _bare(answer: str) -> str:
    """``answer`` without the emphasis, delimiters and full stop around it."""
    answer = " ".join(_SPACE.sub(" ", answer).split()) if "\\\\" not in answer else answer
    for _ in range(4):
        answer = answer.strip().rstrip(".").strip("*`")
        if wrapped := _WRAPPED.fullmatch(answer):
            answer = wrapped[wrapped.lastindex or 0]
    if re.fullmatch(r"[1-9]\d{0,2}( \d{3})+", answer):
        return answer.replace(" ", "")
    answer = re.sub(r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}", answer)
    # LaTeX would read numbers that stand side by side as one.
    return answer.replace(" ", ", ") if re.fullmatch(r"[\d.]+( [\d.]+)+", answer) else answer


def _is_right(candidates: list[str], gold: str) -> bool:
    """Several candidates are right only if each one is, or if together they are the list that was asked for."""
    if not 0 < len(candidates) <= MAX_CANDIDATES:
        return False
    if all(_same(candidate, gold) for candidate in candidates):
        return True
    return len(candidates) > 1 and same_plain_number(gold, gold) is None and _same(", ".join(candidates), gold)


def _same(candidate: str, gold: str) -> bool:
    if candidate == gold or (gold.isalpha() and len(gold) > 1 and candidate.isalpha()):
        return candidate.casefold() == gold.casefold()
    if not candidate or max(len(candidate), len(gold)) > MAX_ANSWER_CHARACTERS:
        return False
    if (verdict := same_plain_number(candidate, gold)) is not None:
        return verdict
    if not re.search(r"[\d\\=π]", candidate) and same_plain_number(gold, gold):
        return False
    # math-verify drops trailing text as a unit, and a second candidate with it.
    if _HIDDEN_NUMBER.search(candidate) and not _HIDDEN_NUMBER.search(gold):
        return False
    return equivalent(candidate, gold)
