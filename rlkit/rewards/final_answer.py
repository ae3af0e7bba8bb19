"""Finds what a solution gives as its final answer. It compares nothing."""

from __future__ import annotations

import re

from rlkit.rewards.notation import HALF_OF_DAY, OTHER_OPTION, PREFIXED, SCALE, in_ascii
from rlkit.rewards.numbers import DIGITS

MAX_CHARACTERS = 20_000
"""Only this much of the end of a solution is read, which bounds the time that any text can take."""

_BRACE = re.compile(r"\\(?:boxed|fbox)\s*\{|\\.|[{}]", re.DOTALL)
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
_MARKER = re.compile(
    r"\banswer(?:\*\*)?(?: is\b:?| ?[:=])|^ {0,3}(?-i:A):"
    # GSM8K's marker, but not a Markdown heading.
    r"|(?<!#)####(?= *[^\sa-z#*][^\n]*\s*\Z| *[-$\d.,]+ *$| *\S+\s*\Z)",
    re.IGNORECASE | re.MULTILINE,
)
_NUMBER = rf"(?:\\?[$€£])?-?(?:{DIGITS})(?:e[-+]?\d+)?"
_GROUP = r"\{(?:[^{}]|\{[^{}]*\})*\}"
_TERM = rf"(?:{PREFIXED}|\d*\.\d*\\overline\{{\d+\}}|{_NUMBER}|\\(?:[dt]?frac|sqrt|pi|infty)(?:{_GROUP})*|[π√])"
_SUFFIX = rf" ?\\?%|!(?= ?=)|_\d+|_\{{\d+\}}|(?: {SCALE})+| ?{HALF_OF_DAY}|[a-z]{{1,3}}\b"
_VALUE = re.compile(
    r"\$\$(?P<a>[^$]{1,1000})\$\$|\\\[(?P<b>.{1,1000}?)\\\]|\\\((?P<c>.{1,1000}?)\\\)"
    # Two prices in a sentence are not a formula.
    r"|(?<![\\\d])\$(?!\d[\d.,]*[ ,.]+[a-zA-Z]{2})(?P<d>[^$\n]{0,1000}[^$\s\\])\$(?!\d)"
    rf"|(?<![\w.])(?P<e>-?{_TERM}(?:(?: ?[-+*/^×÷] ?|:|(?=[\\π√])|(?<=√)){_TERM})*(?:{_SUFFIX})?)",
    re.DOTALL,
)
_COMMAND = re.compile(
    r"\\(?:text\w*|mathrm|mbox|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+|(?:sqrt|sin|cos|tan|log|exp|ln|pi)(?![a-z]{2})"
)
_WORD = re.compile(r"[^\W\d_]{3}|\b(?:or|is|to|of|so|it|cm|km|kg|mm|ml|ft|in|am|pm)\b", re.IGNORECASE)
_DOUBT = re.compile(r"\b(?:or|maybe|perhaps|possibly|alternatively|(?:could|might|may)(?: also)? be)\b", re.IGNORECASE)
_LISTING = re.compile(r"(?:[\s,;|•*/-]|\band\b|\bto\b)*")
_OPTION = re.compile(r"(?i:option |choice )?\**(?:\(([A-J])\)|([A-J])(?:[).:]|(?=\*|, [a-z]{2}| because)))\** ?")
_OTHER_LETTER = re.compile(r"^0 ,? ?(?:or|maybe|perhaps)(?: maybe)? \(?([A-H])\b")
_RETRACTION = re.compile(r"\b(?:final answer|wait|wrong|mistake|incorrect|correction|actually)\b", re.IGNORECASE)


def final_answers(text: str) -> list[str]:
    """The candidates that ``text`` ends on: one for a plain answer, several for a list or a hedge.

    They come from ``<answer>`` tags, else boxes, else the statement after a marker, else the last value.
    """
    text = in_ascii(text[-MAX_CHARACTERS:]).strip()
    if marked := marked_answers(text):
        return marked
    if "\n" not in text and _is_formula(text):
        return [text]
    return _run(text, -1) or [text]


def marked_answers(text: str) -> list[str]:
    """The candidates that ``text`` itself calls its answer."""
    if tagged := _TAGGED.findall(text):
        return [answer for content in tagged for answer in marked_answers(content) or _stated(content.strip())]
    if boxes := _boxes(text):
        cuts = [cut.end() for cut in _RETRACTION.finditer(text, 0, boxes[-1][0])]
        cut = cuts[-1] if cuts and not _DOUBT.search(text, cuts[-1] - 20, boxes[-1][0]) else 0
        after = "0 " + text[boxes[-1][1] + 1 :].lstrip("$\\)] ").partition("\n")[0]
        doubts = _run(after, 0)[1:] + _OTHER_LETTER.findall(after) if _DOUBT.search(after) else []
        return [text[start:end] for start, end in boxes if start >= cut] + doubts
    answers: list[str] = []
    end = len(text)
    for marker in reversed(list(_MARKER.finditer(text))):
        statement = text[marker.end() : end].strip().removeprefix("**").strip()
        if answers and ("\n" in statement or _RETRACTION.search(statement + text[end : end + 6])):
            break
        answers = (_stated(statement) if statement else []) + answers
        end = marker.start()
    return answers


def _boxes(text: str) -> list[tuple[int, int]]:
    """Where the content of each innermost, closed, filled box starts and ends."""
    boxes: list[tuple[int, int]] = []
    opened: list[re.Match[str]] = []
    for brace in _BRACE.finditer(text):
        if brace[0] == "{" or len(brace[0]) > 2:
            opened.append(brace)
        elif brace[0] == "}" and opened and (box := opened.pop())[0] != "{":
            innermost = not boxes or boxes[-1][0] < box.end()
            if innermost and text[box.end() : brace.start()].strip():
                boxes.append((box.end(), brace.start()))
    return boxes


def _stated(statement: str) -> list[str]:
    """The candidates at the start of a statement."""
    line, _, rest = statement.partition("\n")
    if line in ("$$", "\\["):
        return _run(statement, 0)
    if line.lower().startswith("not "):
        return [""]
    if (option := _OPTION.match(line)) and not _is_formula(rest_of_line := line[option.end() :]):
        if _DOUBT.search(rest_of_line) and OTHER_OPTION.search(rest_of_line):
            return [""]
        if _VALUE.match(rest_of_line):
            return [f"({option[1] or option[2]}) {value}" for value in _run(rest_of_line, 0)]
        if _VALUE.search(rest_of_line) or not option[0].endswith(") "):
            return [f"({option[1] or option[2]})"]
    if not _VALUE.search(line):
        return [line] if line[-1:] != ":" else _run(rest, 0)
    if _is_formula(line):
        following = rest.strip().partition("\n")[0]
        listed = _run("0\n" + rest, 0)[1:] if _is_formula(following) or _DOUBT.match(following) else []
        return [re.sub(r"^([\d.,]+)!$", r"\1", line), *listed]  # Outside LaTeX, "18!" is an exclamation.
    if "=" in _VALUE.sub("", line) and not _DOUBT.search(line):
        statement = statement[line.rindex("=") + 1 :]
    return _run(statement, 0)


def _is_formula(text: str) -> bool:
    spans = sum(not value["e"] for value in _VALUE.finditer(text))
    return spans < 2 and not _WORD.search(_COMMAND.sub(" ", text))


def _run(text: str, index: int) -> list[str]:
    """The first (0) or last (-1) value in ``text``, with the values that are listed beside it."""
    values = list(_VALUE.finditer(text))[:: -1 if index else 1]
    run = values[:1]
    for value in values[1:]:
        gap = text[min(value.end(), run[-1].end()) : max(value.start(), run[-1].start())]
        if not (_LISTING.fullmatch(gap) or (len(gap) < 40 and _DOUBT.search(gap))):
            break
        run.append(value)
    return [value[value.lastgroup or 0] for value in run[:: -1 if index else 1]]
