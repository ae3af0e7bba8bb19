import json

import cloudpickle
import pytest

from rlkit.envs import BUILT_IN
from rlkit.errors import InputError

SUMS = [{"Question": f"What is {n} + 1?", "answer": f"{n} + 1 = <<{n}+1={n + 1}>>\n#### {n + 1}"} for n in range(100)]
CODE = {"text": "Double a number.", "test_list": ["assert double(2) == 4", "assert double(5) == 10"]}


def scores(tasks, *completions):
    task = cloudpickle.loads(cloudpickle.dumps(tasks)).draw()
    columns = {name: [value] * len(completions) for name, value in task.row.items()}
    return task.rubric.submit(completions=list(completions), **columns).result().total


def test_one_file_is_divided_between_the_splits_and_two_are_kept_whole(tmp_path):
    path = tmp_path / "sums.jsonl"
    path.write_text("\n".join(map(json.dumps, SUMS)))
    train, test = ({t.prompt for t in BUILT_IN["gsm8k"](split, data=path)} for split in ("train", "test"))
    assert not train & test and len(train | test) == 100 and 0 < len(test) < 25
    assert [len(BUILT_IN["gsm8k"](split, data=path, eval_data=SUMS[:3])) for split in ("train", "test")] == [100, 3]


def test_gsm8k_grades_the_final_answer():
    tasks = BUILT_IN["gsm8k"]("test", eval_data=SUMS[41:])
    assert scores(tasks, r"\boxed{42}", r"\boxed{41}", r"\boxed{41} or \boxed{42}") == [1, 0, 0]


@pytest.mark.slow
def test_math_takes_the_answer_from_a_worked_solution():
    tasks = BUILT_IN["math"]("test", eval_data=[{"problem": "Halve 1.", "solution": r"It is $\boxed{\frac{1}{2}}$."}])
    assert scores(tasks, r"\boxed{0.5}", r"\boxed{2}", r"\boxed{0.5, 2}") == [1, 0, 0]


def test_code_shows_one_test_and_is_graded_on_all():
    tasks = BUILT_IN["code"]("test", eval_data=[CODE])
    prompt = tasks.draw().prompt
    assert "double(2)" in prompt and "double(5)" not in prompt
    assert scores(tasks, "def double(x): return x + x", "def double(x): return 4") == [1, 0]


@pytest.mark.parametrize(
    "name, row, message",
    [
        ("gsm8k", {"question": "Why?", "result": "1"}, "row 1: no value for answer"),
        ("code", {"prompt": "Write.", "tests": " "}, "row 1: no value for tests"),
        ("code", {"prompt": "Write.", "tests": "assert ("}, "row 1: the tests are not Python"),
    ],
)
def test_a_row_that_cannot_be_graded_is_named(name, row, message):
    with pytest.raises(InputError, match=message):
        BUILT_IN[name]("test", eval_data=[row])
