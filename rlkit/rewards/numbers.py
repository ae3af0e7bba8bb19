"""Plain numbers, compared exactly and without SymPy."""

from __future__ import annotations

import re
from decimal import Decimal
from fractions import Fraction

SIGNIFICANT_DIGITS = 6
"""A decimal with at least this many stands for any value that rounds to it."""

DIGITS = r"[1-9]\d{0,2}(?:(?:,\\!|,|\{,\}|\\,|[\u00a0\u2009\u202f])\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+"
_PLAIN = re.compile(
    rf"(?P<sign>[-+]?) ?(?:\\?[$€£] ?)?(?P<inner_sign>-?)(?P<digits>{DIGITS})(?P<exponent>[eE][-+]?\d{{1,3}})?"
    r"(?: ?/ ?(?P<denominator>[1-9]\d*))? ?(?P<percent>\\?%)?"
)

Number = Decimal | Fraction


def same_value(a: Number, b: Number) -> bool:
    """Whether two numbers are equal, or one is the other rounded to enough digits."""
    gap = abs(Fraction(a) - Fraction(b))
    for number in (a, b):
        if gap and isinstance(number, Decimal):
            _, digits, exponent = number.as_tuple()
            if len(digits) >= SIGNIFICANT_DIGITS and int(exponent) < 0 and 2 * gap < Fraction(10) ** int(exponent):
                return Fraction(a).denominator != 1 != Fraction(b).denominator
    return not gap


def same_plain_number(a: str, b: str) -> bool | None:
    """The verdict where both texts are plain numbers, else ``None``. ``25%`` is both 25 and 0.25."""
    first, second = _PLAIN.fullmatch(a), _PLAIN.fullmatch(b)
    if not first or not second:
        return None
    x, y = _value(first), _value(second)
    if bool(first["percent"]) == bool(second["percent"]):
        return same_value(x, y)
    percent, other = (x, y) if first["percent"] else (y, x)
    return same_value(x, y) or same_value(percent / 100, other)


def _value(match: re.Match[str]) -> Number:
    sign = "-" if (match["sign"] == "-") != (match["inner_sign"] == "-") else ""
    number = Decimal(sign + re.sub(r"[^\d.]", "", match["digits"]) + (match["exponent"] or ""))
    return Fraction(number) / int(match["denominator"]) if match["denominator"] else number
