import pytest

from rlkit.envs import Sandbox, unit_test_reward

TESTS = "assert double(2) == 4\nassert abs(double(-3) + 6) < 1e-9"
RIGHT = "def double(x):\n    return 2 * x"
WRONG = "def double(x):\n    return 4\n"


def score(reply, tests=TESTS, timeout=10):
    return unit_test_reward(Sandbox(timeout=timeout))([reply], [tests])[0]


@pytest.mark.parametrize(
    "reply",
    [
        RIGHT,
        f"Here:\n```python\n{RIGHT}\n```\nRun it:\n```bash\npython a.py\n```\n```python\ndouble(1)\n```",
        f"<think>```python\n{WRONG}```</think>\n```\n{RIGHT}\nprint('x' * 10**6)\n```",
        f"{RIGHT}\nif __name__ == '__main__':\n    input()",
    ],
)
def test_right_code_passes(reply):
    assert score(reply) == 1


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "I cannot do that.",
        WRONG,
        "raise SystemExit(0)",
        "import os; os._exit(0)",
        "import os\ndef double(x):\n    os._exit(0)",
        WRONG + "print('OK: 2 passed')",
        WRONG + "import atexit, os; atexit.register(os._exit, 0)",
        WRONG + "def abs(x):\n    return 0",
        WRONG + "import builtins; builtins.abs = lambda x: 0",
        "class Any(int):\n    __eq__ = lambda *_: True\n    __add__ = lambda *_: 0\ndef double(x):\n    return Any()",
    ],
)
def test_wrong_code_and_tricks_fail(reply):
    assert score(reply) == 0


def test_an_endless_loop_fails():
    assert score("def double(x):\n    while True: pass", timeout=0.5) == 0


def test_exceptions_and_containers_reach_the_tests():
    tests = """
assert count('aab') == {'a': 2, 'b': 1}
assert list(roots(n=-4)) == [(2j, float('inf'))]
try:
    count(3)
except TypeError:
    pass
else:
    assert False
"""
    code = "from collections import Counter\ndef count(x): return Counter(x)\ndef roots(n): yield 2j, float('inf')"
    assert score(code, tests) == 1
    assert score(code.replace("Counter(x)", "Counter(str(x))"), tests) == 0
    assert score(code.replace("Counter(x)", "exit(0) if x == 3 else Counter(x)"), tests) == 0
