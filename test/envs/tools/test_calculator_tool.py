import random

import pytest

from rlkit.envs import ToolError
from rlkit.envs.tools.calculator import calculator


@pytest.mark.parametrize(
    "expression, result",
    [("0.1 + 0.2", "0.3"), ("2^10", "1024"), ("6 × 7", "42"), ("-7 // 2", "-4"), ("9 ** 0.5", "3"), ("1/8", "0.125")],
)
def test_results_are_exact(expression, result):
    assert calculator(expression) == result


def test_it_agrees_with_python():
    rng = random.Random(0)
    for _ in range(300):
        a, b, c, d = (rng.randint(1, 9999) for _ in range(4))
        x, y, z = rng.choices("+-*/", k=3)
        expression = f"-{a} {x} ({b} {y} {c}) {z} {d}"
        assert float(calculator(expression)) == pytest.approx(eval(expression), rel=1e-9)


@pytest.mark.parametrize(
    "expression",
    [
        "",
        "1/0",
        "9^9^9^9",
        "1e999",
        "(-1)**0.5",
        "abs(1)",
        "1 +",
        "()",
        "2(3)",
        "...",
        "e",
        "-" * 499,
        "1+" * 400 + "1",
    ],
    ids=lambda expression: expression[:12],
)
def test_what_has_no_value_is_a_tool_error(expression):
    with pytest.raises(ToolError):
        calculator(expression)
