"""Notation that algebra would misread: options, units, scale words, bases, times and repeating decimals."""

from __future__ import annotations

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

from rlkit.rewards.numbers import DIGITS

_SCALES = {"hundred": 2, "thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9, "trillion": 12}
SCALE = rf"(?i:{'|'.join(_SCALES)})s?\b"
PREFIXED = r"(?i:0(?:x[\da-f]+|o[0-7]+|b[01]+))\b"
HALF_OF_DAY = r"(?i:[ap]\.? ?m\b\.?)"

_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox)\s*"
_PLAIN_FORMS = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {ord("−"): ord("-")}
_SIGNS = str.maketrans(
    {"∅": r"\emptyset ", "∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "∪": r"\cup ", "±": r"\pm "}
    | {"·": r"\cdot ", "²": "^2", "³": "^3", "º": "°", "∶": ":"}
    | {c: r"\frac{{{}}}{{{}}}".format(*unicodedata.normalize("NFKC", c).split("⁄")) for c in "½⅓⅔¼¾⅕⅛"}
)
_DEGREES = re.compile(rf"(?:°|\^ ?\\circ\b|\^ ?\{{\\circ\}}|\\degree\b)(?: ?(?:[CF]\b|{_TEXT}\{{ ?[CF]\}}))?")
_REPEATING = re.compile(
    r"(\d*)\.(\d*)(?:\\(?:overline|bar) ?(?:\{(\d+)\}|(\d))|\((\d+)\)|(\\dot\{\d\}(?:\d*\\dot\{\d\})?))"
)
_SCALED = re.compile(rf"({DIGITS})((?:[ ]?{SCALE})+)")
_OPTION = re.compile(r"(?i:option |choice )?(?:\(([A-J])\)|([A-J])(?:\)|[.:](?= )|$)|\(([a-j])\)$)[.:]? ?(.*)")
OTHER_OPTION = re.compile(r"\([A-J]\)|(?<![\w(\\])[A-J][).:](?: |$)|(?:\b(?:or|and|maybe)|^[,/]) ?[A-J]\b")
_BASE = re.compile(r"(-?)\(?(\d[\dA-Za-z.]*|[A-F][\dA-F]+)\)? ?(?:_ ?\{?\(?|\(?(?:in )?base[ -]?)(\d+)\)?\}?")
_CLOCK = re.compile(rf"([01]?\d|2[0-4])(?::([0-5]\d)(?::([0-5]\d))?)? ?({HALF_OF_DAY})?")

_UNITS = {
    spelling: spellings.split()[0]
    for spellings in (
        *("mm millimeter millimetre", "cm centimeter centimetre", "m meter metre", "km kilometer kilometre"),
        *("in inch inche", "ft foot feet", "yd yard", "mi mile", "mg milligram", "g gram", "kg kilogram"),
        *(
            "lb pound",
            "oz ounce",
            "ml milliliter millilitre",
            "l liter litre",
            "gal gallon",
        ),
        *("s sec second", "min minute", "h hr hour", "day", "wk week", "month", "yr year", "dollar usd", "cent"),
        *("deg degree", "rad radian", "sq square", "cu cubic", "mph", "kph kmh"),
    )
    for spelling in spellings.split()
}
_SPEEDS = {"mph": ["mi", "h"], "kph": ["km", "h"]}
_ORDINAL = re.compile(r"(?:(?<=1)st|(?<=2)nd|(?<=3)rd|(?<=\d)th|(?<=\d)\^\{?(?:st|nd|rd|th)\}?)$")
_POWER = r"(?:\^[23]|\^\{[23]\})?"
_WRITTEN_UNIT = re.compile(
    rf"(?<=[^\s,;=(+*/^_-]) ?(?:\\,)?((?:{_TEXT}\{{[A-Za-z ./'()-]+{_POWER}\}}{_POWER}[ /]?)+)(?=$|[,;)\]])"
)
_BARE_UNIT = re.compile(rf"(?:(?<=[\d}})%])|(?<=\\pi)(?= ))( ?)([A-Za-z]+(?:[ ./]+[A-Za-z]+)*){_POWER}$")
_NO_UNIT = re.compile(
    r"\b(?:or|not|maybe|than|least|most|plus|minus|squared|cubed|factorial|halves|thirds|fourths|"
    rf"{SCALE}|pi|sqrt|sin|cos|tan|cot|csc|log|exp|infinity)\b",
    re.IGNORECASE,
)


def in_ascii(text: str) -> str:
    """``text`` with the minus sign and full-width characters as their plain forms."""
    return text if text.isascii() else text.translate(_PLAIN_FORMS)


def without_text(answer: str) -> str:
    """``answer`` with the words of its ``\\text{...}`` set free."""
    return " ".join(re.sub(rf"{_TEXT}\{{([^{{}}]*)\}}|\\[!,]", r"\1", answer).split())


def spelled_out(answer: str) -> str:
    """``answer`` with scale words, repeating decimals and signs in the one form that the comparison reads."""
    answer = re.sub(r"\\varnothing|^\\?\{ ?\\?\}$", r"\\emptyset", answer.translate(_SIGNS))
    answer = _DEGREES.sub(r"^{\\circ}" if re.search("sin|cos|tan|cot|sec|csc", answer) else "", answer)
    answer = re.sub(rf"(?:\\,)?{_TEXT}\{{ ?((?:{SCALE}|percent\b|\\?%)[^{{}}]*)\}}", r" \1", answer)
    answer = re.sub(r" +percent\b", "%", " ".join(answer.split()))
    answer = re.sub(r"\\mathrm\{([ei])\}", r"\1", answer)
    answer = _SCALED.sub(_scaled, answer)
    return _REPEATING.sub(_fraction, answer)


def _scaled(found: re.Match[str]) -> str:
    power = sum(_SCALES[word.lower().removesuffix("s")] for word in re.findall(SCALE, found[2]))
    return f"{Decimal(re.sub(r'[^0-9.]', '', found[1]) + f'e{power}'):f}"


def _fraction(found: re.Match[str]) -> str:
    whole, fixed, *forms = found.groups("")
    period = re.sub(r"\D", "", "".join(forms))
    value = Fraction(f"0{whole}.{fixed}0") + Fraction(int(period), (10 ** len(period) - 1) * 10 ** len(fixed))
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def split_option(answer: str) -> tuple[str, str]:
    """The letter of a multiple-choice answer, and its value. Either may be empty."""
    start = re.sub(rf"^{_TEXT}\{{ ?([^{{}}]*)\}}", r"\1 ", answer).strip()
    if not (found := _OPTION.fullmatch(" ".join(start.split()))):
        return "", answer
    value = found[4]
    if OTHER_OPTION.search(without_text(value)) or value[:1] in tuple("+*/^=,"):
        return "", answer
    return (found[1] or found[2] or found[3]).upper(), value


def split_unit(answer: str) -> tuple[str, set[str]]:
    """``answer`` without the words after its value, and those of them that are units of measure.

    Letters that touch a value are variables, as in ``7t`` and ``3ab``, unless they spell a unit such as ``cm``.
    """
    if ordinal := _ORDINAL.search(plain := without_text(answer)):
        return plain[: ordinal.start()], set()
    words: list[str] = []

    def drop(found: re.Match[str]) -> str:
        text = without_text(re.sub(r"\^(?:\{\d\}|\d)", "", found[found.lastindex or 0]))
        if _NO_UNIT.search(text):
            return found[0]
        words.extend(re.findall("[a-z]+", text.lower()))
        return ""

    answer = _WRITTEN_UNIT.sub(drop, answer).strip()
    if (bare := _BARE_UNIT.search(answer)) and _is_unit(answer[: bare.start()], bool(bare[1]), bare[2]):
        answer = answer[: bare.start()] + drop(bare)
    units = {unit for word in words if (unit := _unit(word))}
    return answer, {part for unit in units for part in _SPEEDS.get(unit, [unit])}


def _unit(word: str) -> str | None:
    return _UNITS.get(word) or (_UNITS.get(word.removesuffix("s")) if len(word) > 2 else None)


def _is_unit(value: str, spaced: bool, words: str) -> bool:
    first = re.split("[ ./]", words)[0].lower()
    if len(first) == 1 or first in ("mg", "hr"):  # These are common variables too.
        stands_apart = spaced or "/" in words or len(first) > 1
        return first in _UNITS and stands_apart and bool(re.fullmatch(rf"-?(?:{DIGITS})", value))
    # A product of variables, such as abc, is written in the alphabet's order.
    is_product = list(first) == sorted(set(first)) or not re.search("[aeiou]", first)
    return bool(_unit(first)) or (len(first) > (2 if spaced else 3) and not is_product)


def split_base(answer: str) -> tuple[str, int | None]:
    """The digits of a numeral such as ``41_8`` or ``0x1F``, and its base."""
    if found := re.fullmatch(f"(-?)({PREFIXED})", without_text(answer)):  # As algebra, it would be a product with 0.
        return found[1] + found[2][2:].upper(), {"x": 16, "o": 8, "b": 2}[found[2][1].lower()]
    if found := _BASE.fullmatch(without_text(answer)):
        return found[1] + found[2].upper(), int(found[3])
    return answer, None


def clock_time(answer: str) -> tuple[int, bool | None] | None:
    """The seconds that a time such as ``4:30 pm`` shows, and whether it is p.m., if it says."""
    if not (found := _CLOCK.fullmatch(re.sub(" ?: ?", ":", without_text(answer)))):
        return None
    hour, minute, second = (int(part or 0) for part in found.groups()[:3])
    return 3600 * hour + 60 * minute + second, found[4][0] in "pP" if found[4] else None
