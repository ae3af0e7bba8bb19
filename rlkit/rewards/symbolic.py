"""The grader's child process: reads pairs of answers, and writes ``1`` or ``0`` for each by math-verify."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import os
import re
import resource
import signal
import sys
import warnings
from decimal import Decimal
from fractions import Fraction
from typing import Any

import math_verify
import sympy
from math_verify import grader

from rlkit.rewards.numbers import same_value

CPU_SECONDS = 2.0
"""Per comparison. Processor time, so that a busy machine gives the same verdicts."""
MEMORY_BYTES = 2 << 30
# Its list of units has t, h and ab, which are variables. Units are gone before an answer comes here.
_LATEX = math_verify.LatexExtractionConfig(
    normalization_config=dataclasses.replace(math_verify.LatexExtractionConfig().normalization_config, units=False)
)


def same(candidate: str, gold: str) -> bool:
    return math_verify.verify(_parse(gold), _parse(candidate), timeout_seconds=None)


def _parse(answer: str) -> list[Any]:
    """Parse all of ``answer``. Left to search the text, math-verify settles for a piece: ``1`` out of ``1+1/e``."""
    answer = answer.replace("**", "^").replace("π", r"\pi ").replace("×", r"\times ").replace("÷", "/")
    answer = re.sub(r"(?:√|(?<!\\)sqrt)(?:\(([^()]*)\)|(\d+))", r"\\sqrt{\1\2}", answer)
    answer = re.sub(r"(?<![\\a-z])(pi|sin|cos|tan|log|ln|exp)(?![a-z])", r"\\\1 ", answer)
    answer = re.sub(r"(?<=\d)[eE]([-+]?\d+)$", r"\\times 10^{\1}", answer)
    answer = re.sub(r"\^(-?\d+)", r"^{\1}", answer)
    answer = re.sub(r"\\?[$€£]", "", answer)
    return math_verify.parse(f"$${answer}$$", [_LATEX], extraction_mode="first_match", parsing_timeout=None)


def _same_number(a: Any, b: Any, *_: int) -> bool:
    """Replaces math-verify's numeric test, whose absolute tolerances make all small numbers equal."""
    if isinstance(a, sympy.MatrixBase | sympy.MatrixExpr) or isinstance(b, sympy.MatrixBase | sympy.MatrixExpr):
        a, b = a.doit(), b.doit()
        return a.shape == b.shape and all(
            _same_number(x, y) or grader.sympy_symbolic_eq(x, y) for x, y in zip(a, b, strict=True)
        )
    bare_a, bare_b = grader.get_pct_val(a, a), grader.get_pct_val(b, b)
    if (bare_a is a) != (bare_b is b) and _same_number(bare_a, bare_b):
        return True
    with contextlib.suppress(TypeError, ValueError, AttributeError, ArithmeticError):
        if a.is_Float or b.is_Float:
            return same_value(_number(a), _number(b))
        a, b = _exact(a), _exact(b)
        # SymPy raises its precision until the difference has 15 right digits; it finds none only in a zero.
        try:
            return (a - b).evalf(15, maxn=1000, strict=True) == 0
        except sympy.PrecisionExhausted:
            return bool(a.is_number and b.is_number and abs((a - b).evalf(15, maxn=1000)) < sympy.Float("1e-500"))
    return False


def _exact(value: Any) -> Any:
    return value.xreplace({x: sympy.Rational(str(x)) for x in value.atoms(sympy.Float)}).doit()


def _number(value: Any) -> Decimal | Fraction:
    if value.is_Float:
        return Decimal(str(value)).normalize()
    value = _exact(value)
    return Fraction(str(value if value.is_Rational else value.evalf(50)))


def _serve() -> None:
    with contextlib.suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    for line in sys.stdin:
        # The signal's default action ends the process, even inside one long call into C.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        verdict = same(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        os.write(1, b"1" if verdict else b"0")


def main() -> None:
    logging.disable()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    sys.stdout = sys.stderr
    grader.sympy_numeric_eq = _same_number
    same(r"\frac{x^2}{\sqrt{2}} + \sin(x)", "(x + 1)^2")  # Loads SymPy's lazy parts outside the time limit.
    # A fork does the work, so that replacing one that ran out of time costs no imports.
    while worker := os.fork():
        if not os.WIFSIGNALED(os.waitpid(worker, 0)[1]):
            return
        os.write(1, b"0")
    _serve()


if __name__ == "__main__":
    main()
