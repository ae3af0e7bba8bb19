import asyncio
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import psutil
import pytest

from rlkit import background
from rlkit.errors import InputError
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
# Each is (one answer, another), and holds with either one as the reference.
SAME = [
    (r"\textbf{(B)}\ 15", "B"),
    (r"\textbf{(B) }15", "15"),
    (r"\mathrm{(C)}\ \frac{1}{2}", "(C) 0.5"),
    (r"\text{(E)}", "E"),
    ("(b)", "B"),
    ("D. -3", "-3"),
    ("45°", r"45^\circ"),
    (r"45^{\circ}", "45 degrees"),
    ("20°C", "20"),
    (r"\sin 30°", r"\sin 30^\circ"),
    (r"0.\overline{6}", r"\frac{2}{3}"),
    (r"-1.1\overline{6}", "-7/6"),
    (r"0.\dot{1}4285\dot{7}", "1/7"),
    ("0.(3)", r".\bar3"),
    (r"\emptyset", r"\varnothing"),
    ("∅", r"\{\}"),
    ("(-∞, 2]", r"(-\infty, 2]"),
    ("2½", "2.5"),
    ("7t", r"t \cdot 7"),
    ("9-4t", "-4 t + 9"),
    ("3ab", "3ba"),
    ("x+2h", "2h+x"),
    (r"2\mathrm{i}", "2i"),
    ("5cm", "5"),
    ("5 m", r"5\text{ meters}"),
    (r"12\,\text{cm}^2", "12 square centimeters"),
    (r"9\pi \text{ in}^{2}", r"9\pi"),
    (r"3\,\mathrm{m/s^2}", "3"),
    (r"\frac{1}{2} \text{ cup}", "0.5 cups"),
    ("60 km/h", "60"),
    (r"3 \text{ cm}, 4 \text{ cm}", "3, 4"),
    (r"12^{\text{th}}", "12"),
    ("3rd", "3"),
    ("－３．５", "-7/2"),
    ("18 eggs", r"18 \text{ (children's) T-shirts}"),
    ("60 mph", r"60 \text{ miles per hour}"),
    (r"\frac{1}{2}mg", r"\frac{mg}{2}"),
    (r"2\pi hr", r"2\pi rh"),
    (r"33\frac{1}{3}\text{\%}", r"\frac{100}{3}"),
    ("25 percent", r"25\%"),
    ("41_8", "41_{8}"),
    ("41_8", "41"),
    ("1a_{16}", r"\text{1A}_{16}"),
    (r"101 \text{ base } 2", "(101)_2"),
    ("4:30", "04:30"),
    (r"4:30\text{ p.m.}", "16:30"),
    (r"4\!:\!30 PM", "4:30"),
    ("4 pm", "4:00 p.m."),
    ("12:15 am", "0:15"),
    ("1:2:6", "2 : 4 : 12"),
    (r"1:\sqrt{2}", r"\sqrt{2}:2"),
    ("a:b = 3:4", "3:4"),
    (r"2.5\text{ billion}", "2,500,000,000"),
    (r"\$2.5 \text{ million dollars}", "2500 thousand"),
    ("3 lakh", "300,000"),
    ("0x1f", "1F_{16}"),
    ("3 hundred thousand", r"3 \times 10^5"),
]
DIFFERENT = [
    (r"\textbf{(B)}\ 15", "C"),
    (r"\textbf{(B)}\ 15", "16"),
    ("(B) 15", "(C) 15"),
    ("(B) 15", "(B) 16"),
    ("(A) or (B)", "A"),
    ("(A) 3 (B) 4", "A"),
    ("A, B", "A"),
    (r"\text{(A)}, \text{(B)}", "A"),
    ("(A)+1", "A"),
    ("45°", "46°"),
    (r"0.\overline{6}", "0.6"),
    (r"0.1\overline{6}", r"0.\overline{16}"),
    *((f"7{variables}", "7") for variables in [*"cdghlmost", "ab", "bc", "abc", "xyz", " t", " ab", " abc", "st"]),
    ("x+2h", "x+2t"),
    ("9-4t", "9-4"),
    ("9 - 4 m", "5"),
    (r"\frac{1}{2}h", "0.5"),
    (r"2\mathrm{i}", "2"),
    ("5 cm", "5 kg"),
    (r"5\text{ hours}", r"5\text{ minutes}"),
    (r"5 \text{ or more}", "5"),
    ("5 squared", "5"),
    ("41_6", "41_8"),
    ("41_{8}", "33"),
    ("(41_6, 2)", "(41_8, 2)"),
    ("4:30", "2:15"),
    ("4:30", r"\frac{2}{15}"),
    ("4:30 am", "4:30 pm"),
    ("4:30 am", "16:30"),
    ("4:30", "16:30"),
    ("4:30, 5:00", "2:15, 5:00"),
    ("1:2:6", "1:3:4"),
    ("1:2:6", "1:12"),
    ("1:2", "2:1"),
    ("0:0", "1:2"),
    ("1:2", "0.5"),
    (r"2.5\text{ billion}", "2.5"),
    ("2.5 million", "2.5 billion"),
    ("0x1F", "0x20"),
    ("0b101", "0"),
    (r"\frac{1}{2} \text{ million}", "0.5"),
]
RIGHT += [
    ("Answer: B) 15", "B"),
    ("The answer is (B) 15 apples.", r"\textbf{(B)}\ 15"),
    ("The answer is **(B)** because 3 + 4 = 7.", "B"),
    ("The answer is B, since 3 + 4 = 7.", "B"),
    ("The answer is option B.", "B"),
    ("Answer: (B) Paris", "B"),
    ("Answer: (B) Paris", "Paris"),
    ("The firm earns $2.5 million a year.", 2_500_000),
    ("The train leaves at 4:30 p.m. on the dot.", "16:30"),
    ("She wakes at 7am.", 7),
    ("It weighs 5kg in all.", 5),
    ("He came 3rd in the race.", 3),
    ("In hexadecimal that makes 0x1F here.", "0x1f"),
    (r"That gives 0.\overline{6} in the end.", "2/3"),
]
WRONG += [
    ("The answer is (A) 3 apples or (B) 4 apples.", "A"),
    ("The answer is (A), or maybe (B).", "A"),
    (r"\boxed{A} or B", "A"),
    ("The firm earns $2.5 million a year.", 2.5),
    ("So the area must be 3ab.", 3),
    ("In that base we have 41_6.", "41_8"),
    ("The train leaves at 4:30 a.m. on the dot.", "4:30 pm"),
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


@pytest.mark.parametrize(("a", "b"), SAME + DIFFERENT)
def test_notation_is_read_for_what_it_means(a, b):
    assert math_answer([rf"\boxed{{{a}}}", rf"\boxed{{{b}}}"], [b, a]) == [float((a, b) in SAME)] * 2


def test_repeating_decimals_are_the_fractions_that_long_division_gives():
    rng = random.Random(0)
    for _ in range(20):
        top, bottom = rng.randint(1, 200), rng.choice([3, 6, 7, 11, 12, 27, 44])
        digits, seen, left = "", [], top % bottom
        while left not in seen:
            seen.append(left)
            digits, left = digits + str(left * 10 // bottom), left * 10 % bottom
        said = rf"{top // bottom}.{digits[: seen.index(left)]}\overline{{{digits[seen.index(left) :]}}}"
        assert math_answer([said] * 2, [f"{top}/{bottom}", f"{top + 1}/{bottom}"]) == [1.0, 0.0], said


def test_answers_may_be_arrays_or_the_object_of_verl():
    answers = [np.array([6, 7]), np.array(["7"], dtype=object), np.float32(7), {"style": "rule", "ground_truth": ["7"]}]
    assert math_answer(["7"] * 4, answers) == [1.0] * 4 and math_answer(["8"] * 4, answers) == [0.0] * 4
    with pytest.raises(InputError, match=r"keys \['value'\]"):
        math_answer(["7"], [{"value": 7}])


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
