import asyncio
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import psutil
import pytest

from rlkit import background
from rlkit.rewards import completion_text, math_answer

RIGHT = [
    ("18", 18),
    ("She makes 9 * 2 = $18 every day.", 18.0),
    ("It costs $5 for one and $18 for all.", "18"),
    ("The answer is 18 dollars for 9 eggs.", "9 * 2 = <<9*2=18>>18\n#### 18"),
    ("The answer is 9 * 2 = 18 dollars.", 18),
    ("**Answer:** 1,250.00", "1250"),
    ("**Final Answer:**\n\n$$\n\\frac{1}{2}\n$$", 0.5),
    ("#### Step 1\nAdd 3.\n#### 2. Result\nThat gives 7.", 7),
    ("#### -3", "a - b\n#### -3"),
    ("so 2 + 2\nA: 4", "two and two\nA: 4"),
    ("<answer> 18 </answer> for 9 eggs", 18),
    (r"\boxed{\$1{,}000}", "1,000"),
    (r"\boxed{18 \text{ dollars}}", 18),
    (r"\boxed{18}. Check: 18 / 2 = 9, so $\boxed{18.0}$", 18),
    (r"\boxed{17}. Wait, I added badly. \boxed{18}", 18),
    ("<think>17 or 19</think>18", 18),
    ("17 or 19</think>It is 18.", 18),
    ("25%", 25),
    ("25%", 0.25),
    ("0.3", 0.1 + 0.2),
    ("0.00001", 1e-5),
    ("0.333333", "1/3"),
    ("It is −4.", -4),
    (r"\sqrt{2}", r"\boxed{\sqrt{2}}"),
    (r"\boxed{\sqrt{2}}", r"\sqrt{2}"),
    (r"So the side is 2\sqrt{2}.", r"\sqrt{8}"),
    ("sqrt(2)/2", r"\frac{1}{\sqrt2}"),
    ("2*pi", r"2\pi"),
    ("1 + 1/e", r"1+\frac{1}{e}"),
    (r"\boxed{2^{-98}}", "1/2^98"),
    (r"\boxed{1.414214}", r"\sqrt{2}"),
    (r"\boxed{1.5 \times 10^{-9}}", 1.5e-9),
    (r"\boxed{\sqrt{3+2\sqrt{2}}}", r"1+\sqrt{2}"),
    ("The answer is $(x+1)^2$.", "x^2+2x+1"),
    (r"\boxed{x = 5}", 5),
    (r"\boxed{2\frac{1}{2}}", 2.5),
    (r"\boxed{90^\circ}", 90),
    (r"\boxed{3} and \boxed{-2}", "-2, 3"),
    (r"\boxed{(0.5, 3]}", r"\left(\frac12, 3\right]"),
    (r"\boxed{\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}"),
    ("The answer is Evelyn.", r"\text{Evelyn}"),
    ("7", [6, 7]),
    ("4", "Since 2+2=4, we get 4 apples."),
    ("The answer is 18!", 18),
    (r"The answer is $5!$", 120),
    ("The answer is 2 1/2", 2.5),
    ("The answer is 5\n\n1. Count the red ones.", 5),
]
WRONG = [
    ("", 0),
    ("no idea", 0),
    ("180", 18),
    ("The answer is not 18.", 18),
    ("-18", 18),
    ("The answer is 3/18", 18),
    ("The answer is 18/3 apples", 18),
    ("The answer is 18x", 18),
    ("1234568", 1234567),
    ("1000000.4", 1000000),
    ("0.33", "1/3"),
    ("1.0000001", 1),
    ("12345678901234567890", 12345678901234567891),
    (r"\boxed{\frac{1}{2^{99}}}", r"\frac{1}{2^{98}}"),
    ("1/2^99", "1/2^98"),
    (r"\boxed{e^{-100}}", "e^{-101}"),
    (r"\boxed{1 + 10^{-40}\pi}", r"1 + 10^{-41}\pi"),
    (r"\boxed{(1, 2^{-99})}", "(1, 2^{-98})"),
    (r"\boxed{0.0000001}", r"\frac{2}{10^7}"),
    (r"\boxed{10^{-30}}", "0.0"),
    (r"\boxed{\frac{x}{2^{99}}}", r"\frac{x}{2^{98}}"),
    ("1-1/e", "1+1/e"),
    (r"\boxed{1-\frac{1}{e}}", r"1+\frac{1}{e}"),
    (r"\boxed{1-1/e}", r"\boxed{1+1/e}"),
    (r"\boxed{2+\sqrt{3}}", r"2+\sqrt{5}"),
    (r"\boxed{3}", "-2, 3"),
    (r"\boxed{(2, 1)}", "(1, 2)"),
    (r"\boxed{\text{on}}", r"\text{no}"),
    (r"<think>\boxed{18}</think>I give up.", 18),
    (r"<think>so \boxed{18}", 18),
    (r"<think>a</think><think>\boxed{18}", 18),
    (r"\boxed{18}</think>", 18),
    (r"\boxed{18", 180),
]
HEDGES = [
    r"\boxed{A} or \boxed{B}",
    r"\boxed{A} \boxed{B}",
    "Maybe $\\boxed{A}$.\n\nOr else it is $\\boxed{B}$.",
    r"\boxed{A, B}",
    r"\boxed{A \quad B}",
    r"\boxed{A \text{ or } B}",
    r"\boxed{A \text{ or B}}",
    r"$\boxed{A}$ or B",
    "The answer is A or B.",
    "The answer is A apples, or maybe B apples.",
    "The answer is $A$ or $B$.",
    "It could be A. It could be B.",
    "The candidates are A, B",
    "A B",
    "The answer is A\nor B",
    "A\nB",
    "Answer: A\nAnswer: B",
    "#### A\n#### B",
    "<answer>A</answer><answer>B</answer>",
    "<answer>A or B</answer>",
]


@pytest.mark.parametrize(("completion", "answer"), RIGHT)
def test_right_answers_score_one(completion, answer):
    assert math_answer([completion], [answer]) == [1.0]


@pytest.mark.parametrize(("completion", "answer"), WRONG)
def test_wrong_answers_score_zero(completion, answer):
    assert math_answer([completion], [answer]) == [0.0]


@pytest.mark.parametrize("hedge", HEDGES)
def test_listing_candidates_earns_nothing(hedge):
    text = hedge.replace("Answer", "answer").replace("A", "17").replace("B", "18")
    assert math_answer([text, text], [17, 18]) == [0.0, 0.0]


def test_fractions_of_any_size_are_graded_as_exact_arithmetic_does():
    rng = random.Random(0)
    for _ in range(40):
        a, b, c, d = (rng.randint(1, 2) for _ in range(4))
        power = rng.choice([0, 5, 20, 200])
        expected = float(Fraction(a, b) == Fraction(c, d))
        guess, gold = (rf"\frac{{{p}\pi}}{{{q} \cdot 7^{{{power}}}}}" for p, q in ((a, b), (c, d)))
        assert math_answer([rf"\boxed{{{guess}}}"], [gold]) == [expected], (guess, gold)


def test_any_text_gets_a_verdict():
    rng = random.Random(0)
    pieces = [*"{}$\n 1.,=-", r"\boxed{", "answer is", "####", "<answer>", "</answer>", r"\(", r"\[", "or", "\ud800"]
    texts = ["".join(rng.choices(pieces, k=rng.randint(0, 12))) for _ in range(150)]
    texts += [piece * 20_000 for piece in pieces]
    assert set(math_answer(texts, [987] * len(texts))) == {0.0}


def test_a_row_without_an_answer_is_not_scored():
    assert math_answer(["1"] * 3, [None, " ", float("nan")]) == [None] * 3


def test_a_reasoning_block_that_the_prompt_opened_must_be_closed():
    assert math_answer(["18", "a</think>18"], [18, 18], prompts=["Q\n<think>\n"] * 2) == [0.0, 1.0]


def test_only_the_last_assistant_message_is_graded():
    turns = [{"role": "assistant", "content": "17"}, {"role": "assistant", "content": [{"type": "text", "text": "5"}]}]
    completion = [*turns, {"role": "tool", "content": "18"}]
    assert completion_text(completion) == "5"
    assert completion_text([{"role": "assistant", "tool_calls": []}]) == ""
    assert math_answer([completion] * 3, [5, 17, 18]) == [1.0, 0.0, 0.0]


def test_threads_and_async_code_get_their_own_verdicts():
    def grade(n):
        return math_answer([rf"\sqrt{{{n * n}}}"] * 2, [n, n + 1])

    async def in_a_loop():
        return grade(99)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(grade, range(2, 26))) == [[1.0, 0.0]] * 24
    assert asyncio.run(in_a_loop()) == [1.0, 0.0]


def test_an_endless_computation_scores_zero_and_grading_goes_on():
    # On a daemon thread: leaving a pool would wait for a call that never ends.
    call = background.submit(math_answer, [r"\boxed{9^{9^{9^9}}}", r"\sqrt{49}"], [7, 7])
    assert call.result(timeout=40) == [0.0, 1.0]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", "os.kill(os.getpid(), 9)"])
def test_a_script_without_a_main_guard_runs_once_and_leaves_no_process(tmp_path, ending):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, psutil\nfrom rlkit.rewards import math_answer\n"
        "print(*math_answer(['9^9^9^9', '2^3'], [1, 8]))\n"
        f"print(*[p.pid for p in psutil.Process().children(recursive=True)], flush=True)\n{ending}"
    )
    scores, pids = subprocess.run([sys.executable, script], capture_output=True, text=True).stdout.splitlines()
    assert scores == "0.0 1.0" and pids
    left = [p for p in psutil.process_iter() if str(p.pid) in pids.split()]
    assert all(p.status() == psutil.STATUS_ZOMBIE for p in psutil.wait_procs(left, timeout=5)[1])


def test_importing_rewards_and_grading_plain_numbers_loads_nothing_heavy():
    code = (
        "import sys, rlkit.rewards as r; assert r.math_answer(['So 1,000.'], [1000]) == [1]\n"
        "assert not any(g.process for g in r.grader._graders)\n"
        "assert not {'torch', 'transformers', 'sympy', 'openai'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
