"""Exact arithmetic on a model's text, without ``eval``."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from rlkit.envs.tools.tool import ToolError

_MAX_CHARS = 500
_MAX_BITS = 4096
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_SYNTAX = "Use only numbers, parentheses and + - * / // % **."


def calculator(expression: str) -> str:
    """Evaluate an arithmetic expression."""
    value = evaluate(expression)
    return str(value.numerator) if value.denominator == 1 else f"{float(value):.15g}"


def evaluate(expression: str) -> Fraction:
    """The value of an expression. Raises ``ToolError`` if it has none, or if it is too large to work out at once."""
    if len(expression) > _MAX_CHARS:
        raise ToolError(f"The expression is longer than {_MAX_CHARS} characters.")
    source = " ".join(expression.replace("^", "**").replace("×", "*").replace("÷", "/").split())
    if not re.fullmatch(r"[0-9.eE+\-*/%() ]+", source):
        raise ToolError(_SYNTAX)
    try:
        return _value(ast.parse(source, mode="eval").body)
    except ZeroDivisionError:
        raise ToolError("Division by zero.") from None
    except OverflowError:
        raise ToolError("The number is too large.") from None
    except (SyntaxError, RecursionError):
        raise ToolError(_SYNTAX) from None


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int(number) | float(number)):
            if math.isinf(number):
                raise OverflowError
            return Fraction(str(number))
        case ast.UnaryOp(op=sign, operand=operand):
            return _OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left=left, op=op, right=right):
            a, b = _value(left), _value(right)
            if isinstance(op, ast.Pow) and (_bits(a) - 1) * abs(b) > _MAX_BITS:
                raise OverflowError
            result = _OPERATORS[type(op)](a, b)
            if isinstance(result, complex):
                raise ToolError("The result is not a real number.")
            if _bits(result := Fraction(result)) > _MAX_BITS:
                raise OverflowError
            return result
    raise ToolError(_SYNTAX)


def _bits(number: Fraction) -> int:
    return max(number.numerator.bit_length(), number.denominator.bit_length())
