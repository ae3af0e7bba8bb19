"""Whether one final answer is the same as another."""

from __future__ import annotations

import re

from rlkit.rewards.grader import equivalent
from rlkit.rewards.notation import clock_time, spelled_out, split_base, split_option, split_unit, without_text
from rlkit.rewards.numbers import same_plain_number

MAX_ANSWER_CHARACTERS = 1_000
MAX_RATIO_TERMS = 8

_WRAPPED = re.compile(r"\$+([^$]+)\$+|\\\((.+)\\\)|\\\[(.+)\\\]|\\(?:text|textbf|mathbf|mathrm)\{([^{}]+)\}", re.DOTALL)
_SPACE = re.compile(r"\\q?quad|\\[ ;:]|~|\s")


def bare(answer: str) -> str:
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


def same_answer(candidate: str, gold: str) -> bool:
    """A label that only one side has (an option's letter, a unit, a base) is not asked of the other."""
    if candidate == gold or (gold.isalpha() and len(gold) > 1 and candidate.isalpha()):
        return candidate.casefold() == gold.casefold()
    if not candidate or max(len(candidate), len(gold)) > MAX_ANSWER_CHARACTERS:
        return False
    if (verdict := same_plain_number(candidate, gold)) is not None:
        return verdict
    (letter, value), (gold_letter, gold_value) = split_option(candidate), split_option(gold)
    if letter and gold_letter:
        return letter == gold_letter and (not (value and gold_value) or same_answer(bare(value), bare(gold_value)))
    if (letter and value) or (gold_letter and gold_value):
        return same_answer(bare(value), bare(gold_value))
    candidate, gold = spelled_out(candidate), spelled_out(gold)
    for compare in (_same_time, _same_numeral):
        if (verdict := compare(candidate, gold)) is not None:
            return verdict
    (candidate, units), (gold, gold_units) = split_unit(candidate), split_unit(gold)
    if units and gold_units and not (units <= gold_units or gold_units <= units):
        return False
    return _same_ratio(candidate, gold) if _has_ratio(candidate) or _has_ratio(gold) else _same_value(candidate, gold)


def _same_time(candidate: str, gold: str) -> bool | None:
    """The verdict where both may be times of day, so that 4:30 is not the ratio 2:15."""
    first, second = clock_time(candidate), clock_time(gold)
    if first is None or second is None:
        return None
    (seconds, is_pm), (gold_seconds, gold_is_pm) = first, second
    half_day = 12 * 3600
    if is_pm is None and gold_is_pm is None:
        return seconds == gold_seconds
    on_the_dial = seconds % half_day == gold_seconds % half_day
    halves = {True if pm is None and time >= half_day + 3600 else pm for time, pm in (first, second)} - {None}
    return on_the_dial and len(halves) == 1


def _same_numeral(candidate: str, gold: str) -> bool | None:
    """The verdict where bases decide it. math-verify drops them."""
    (digits, base), (gold_digits, gold_base) = split_base(candidate), split_base(gold)
    if base or gold_base:
        return (base or gold_base) == (gold_base or base) and digits.upper().lstrip("0") == gold_digits.upper().lstrip(
            "0"
        )
    bases, gold_bases = (sorted(re.findall(r"\d_\{?(\d+)", answer)) for answer in (candidate, gold))
    return False if bases and gold_bases and bases != gold_bases else None


def _has_ratio(answer: str) -> bool:
    return ":" in answer and not re.search(r"\\\{|\\to", answer)


def _same_ratio(candidate: str, gold: str) -> bool:
    """Term by term. math-verify would divide, so that 1:2:6 and 1:3:4 were both 1/12."""
    terms, gold_terms = (without_text(x).rpartition("=")[2].split(":") for x in (candidate, gold))
    if len(terms) != len(gold_terms) or len(terms) > MAX_RATIO_TERMS:
        return False
    if "," in candidate + gold:  # A list of ratios or times.
        return without_text(candidate).replace(" ", "") == without_text(gold).replace(" ", "")
    pairs = [(a.strip(), b.strip()) for a, b in zip(terms, gold_terms, strict=True)]
    if all(_same_value(a, b) for a, b in pairs):
        return True
    (first, gold_first), *rest = pairs
    return not same_plain_number(first, "0") and all(
        equivalent(rf"\frac{{{a}}}{{{first}}}", rf"\frac{{{b}}}{{{gold_first}}}") for a, b in rest
    )


def _same_value(candidate: str, gold: str) -> bool:
    if candidate == gold:
        return True
    if (verdict := same_plain_number(candidate, gold)) is not None:
        return verdict
    if not re.search(r"[\d\\=π]", candidate) and same_plain_number(gold, gold):
        return False
    if equivalent(candidate, gold):
        return True
    numbers = [re.sub(r" ?\\?%$", "", answer) for answer in (candidate, gold)]  # math-verify reads few with a % sign.
    return numbers != [candidate, gold] and equivalent(*numbers)
