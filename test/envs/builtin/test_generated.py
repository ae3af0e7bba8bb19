import re

import cloudpickle
import numpy as np
import pytest

from rlkit import background
from rlkit.envs import BUILT_IN, calculator_demonstrations, check_env
from rlkit.envs.builtin.arithmetic import right_number
from rlkit.envs.builtin.countdown import reaches_target
from rlkit.envs.builtin.instructions import follows_instructions
from rlkit.envs.builtin.shapes import right_side
from rlkit.errors import InputError


def numbers(task):
    return tuple(sorted(map(int, re.findall(r"\d+", task.prompt))))


IDENTITY = {
    "arithmetic": numbers,
    "calculator": numbers,
    "countdown": numbers,
    "guess_number": numbers,
    "instructions": lambda task: (task.row["topic"], frozenset(task.row["constraints"])),
}


def drawn(tasks):
    return [tasks.draw() for _ in range(len(tasks))]


def say(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize("name", IDENTITY)
def test_the_test_split_is_fixed_and_shares_no_problem_with_training(name):
    make, identity = BUILT_IN[name], IDENTITY[name]
    test, again = (drawn(make("test", seed)) for seed in (0, 1))
    assert len(test) == 200
    assert [(t.prompt, t.row, t.seed) for t in test] == [(t.prompt, t.row, t.seed) for t in again]
    train = [drawn(cloudpickle.loads(cloudpickle.dumps(make("train", seed, size=1500)))) for seed in (0, 1)]
    assert [t.prompt for t in train[0]] != [t.prompt for t in train[1]]
    assert not set(map(identity, test)) & set(map(identity, train[0] + train[1]))


@pytest.mark.parametrize(
    "name, options",
    [
        ("arithmetic", {"split": "dev"}),
        ("arithmetic", {"size": 0}),
        ("countdown", {"count": 1}),
        ("instructions", {"count": 9}),
        ("guess_number", {"turns": 0}),
    ],
)
def test_bad_options_are_refused(name, options):
    with pytest.raises(InputError):
        BUILT_IN[name](**options)


def test_arithmetic_answers_are_the_sums():
    for task in drawn(BUILT_IN["arithmetic"]("test")):
        assert task.system_prompt == "Answer briefly."
        assert task.row["answer"] == str(eval(re.fullmatch(r"What is (\d\d \+ \d\d)\?", task.prompt)[1]))


@pytest.mark.parametrize(
    "reply, score",
    [
        *((right, 1) for right in ["1068", "23 + 45 = 1,068.", "**1068.0**", "So...1068", "<think>7</think>1068"]),
        *((wrong, 0) for wrong in ["", "1069", "-1068", "1068.5", ".1068", "21068", "1068 or 1069", "<think>1068"]),
    ],
)
def test_only_the_last_number_counts_and_only_after_a_clean_stop(reply, score):
    assert right_number([reply, [say(reply)], reply], ["1068"] * 3, ["stop", "stop", "length"]) == [score, score, 0]


def test_a_tools_output_is_not_the_models_answer():
    assert right_number([[say("Wait."), {"role": "tool", "content": "6"}]], ["6"], ["stop"]) == [0]


def test_demonstrations_are_what_the_env_would_play_and_hold_no_test_problem():
    test = drawn(BUILT_IN["calculator"]("test"))
    env, held_out = test[0].env(), set(map(numbers, test))
    demonstrations = list(calculator_demonstrations(300))
    assert len(demonstrations) == 300
    for demonstration in demonstrations:
        question, call, result, final = demonstration["messages"]
        a, b = sorted(map(int, re.findall(r"\d+", question["content"])))
        assert (a, b) not in held_out and demonstration["tools"] == env.tools
        assert background.run_async(env.step(call)).result().messages == [result]
        assert final == say(str(a * b))


@pytest.mark.parametrize(
    "reply, score",
    [
        ("<answer>(5 - 3) * 2</answer>", 1),
        ("<answer>2 × (5 - 3) = 4</answer>", 1),
        ("<answer>(5 + 3) / 2</answer>", 1),
        ("<answer>5 + 3 + 2</answer>", 0),
        ("<answer>5 + 3 + 2 = 4</answer>", 0),
        ("<answer>(5 - 3) * 2 = 9</answer>", 0),
        ("<answer>4</answer>", 0),
        ("<answer>2 * 2</answer>", 0),
        ("<answer>(5 - 3) ** 2</answer>", 0),
        ("<answer>(5 + 3) // 2</answer>", 0),
        ("<answer>2 5 3</answer>", 0),
        ("(5 - 3) * 2", 0),
        ("<think><answer>(5 - 3) * 2</answer></think>", 0),
        ("<answer>(5 - 3) * 2</answer><answer>5 + 3 + 2</answer>", 0),
    ],
)
def test_countdown_needs_each_number_once_and_the_target(reply, score):
    assert reaches_target([reply], [[2, 3, 5]], [4]) == [score]


def test_every_countdown_puzzle_can_be_solved():
    for row in (task.row for task in drawn(BUILT_IN["countdown"]("test", count=4))):
        assert eval(row["solution"]) == pytest.approx(row["target"])
        assert reaches_target([f"<answer>{row['solution']}</answer>"], [row["numbers"]], [row["target"]]) == [1]


TEXT = "Rivers run down to the sea"


@pytest.mark.parametrize(
    "rule, kept, broken",
    [
        ("max_words:6", TEXT, TEXT + " slowly"),
        ("min_words:7", TEXT + " slowly", TEXT),
        ("lowercase:", TEXT.lower(), TEXT),
        ("uppercase:", TEXT.upper(), TEXT),
        ("include:old", "Old " + TEXT, "Cold " + TEXT),
        ("exclude:of", TEXT + " often", TEXT + " OF old"),
        ("no_commas:", TEXT, TEXT + ", slowly"),
        ("ending:Thank you.", TEXT + ". Thank you.\n", "Thank you. " + TEXT),
        ("bullets:2", f"- {TEXT}\n- They flood", f"- {TEXT}\n- They flood\n- They dry"),
    ],
)
def test_each_constraint_is_checked(rule, kept, broken):
    scores = follows_instructions([kept, broken, kept], ["rivers"] * 3, [[rule]] * 3, ["stop", "stop", "length"])
    assert scores == [1, 0, 0]


@pytest.mark.parametrize("reply", ["", "rivers", "rivers " * 30, TEXT + " sea" * 40, "Cats sleep for most of the day"])
def test_saying_nothing_about_the_topic_earns_nothing(reply):
    assert follows_instructions([reply], ["rivers"], [["no_commas:"]], ["stop"]) == [0]


def test_bisection_wins_every_game_and_listing_every_number_is_one_guess():
    listing_wins = 0
    for task in drawn(BUILT_IN["guess_number"]("test")):
        env = task.env()
        low, high = map(int, re.search(r"from (\d+) to (\d+)", env.reset(task)).groups())
        everything = say(" ".join(map(str, range(low, high + 1))))
        while not (step := env.step(say(f"{(guess := (low + high) // 2)}"))).done:
            low, high = (guess + 1, high) if step.messages == "Higher." else (low, guess - 1)
        assert step.reward == 1
        env = task.env()
        env.reset(task)
        while not (step := env.step(everything)).done:
            assert step.reward == 0
        listing_wins += step.reward
    assert listing_wins < 30


@pytest.mark.parametrize("name", ["calculator", "guess_number"])
def test_built_in_envs_pass_check_env(name):
    assert check_env(BUILT_IN[name](size=10)) == []


def side_in(task):
    rows, columns = np.nonzero(np.asarray(task.pictures[0].image()).min(2) < 255)
    x, y = columns.mean() - 64, rows.mean() - 64
    return ("left", "right")[int(x > 0)] if abs(x) > abs(y) else ("top", "bottom")[int(y > 0)]


def test_only_its_picture_tells_where_a_shape_is():
    train, test = list(BUILT_IN["shapes"](size=200)), list(BUILT_IN["shapes"]("test"))
    assert len({task.text for task in train + test}) == 1
    assert len({task.pictures for task in train + test}) == 400
    assert all(side_in(task) == task.row["answer"] for task in test)
    shuffled = BUILT_IN["shapes"]("test", shuffle_pictures=True)
    assert 0.15 < np.mean([side_in(task) == task.row["answer"] for task in shuffled]) < 0.35
    assert right_side([" Left.", "It is on the left", "left or top", "leftover", "Top"], ["left"] * 5) == [
        1,
        1,
        0,
        0,
        0,
    ]
