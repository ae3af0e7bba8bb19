import itertools
import json

import cloudpickle
import pytest

from rlkit.errors import InputError
from rlkit.tasks.tasks import Tasks

ROWS = [{"prompt": f"q{i}", "answer": i} for i in range(20)]


def needs_answer(completions, answer):
    raise AssertionError("a reward must not be called to try it out")


def endless():
    return ({"question": f"q{i}", "answer": i} for i in itertools.count())


def drawn(tasks, count):
    return [(t.id, t.prompt, t.row, t.seed, t.origin) for t in (tasks.draw() for _ in range(count))]


SOURCES = {
    "list": lambda: ROWS,
    "endless generator": endless,
    "generator function": lambda: endless,
    "finite generator": lambda: iter(ROWS),
    "finite generator function": lambda: lambda: iter(ROWS),
}


def test_each_epoch_holds_every_row_once_in_an_order_set_by_the_seed():
    draws = drawn(Tasks(ROWS), 60)
    epochs = [tuple(draw[2]["answer"] for draw in draws[i : i + 20]) for i in (0, 20, 40)]
    assert all(sorted(epoch) == list(range(20)) for epoch in epochs) and len(set(epochs)) == 3
    assert all(prompt == f"q{row['answer']}" for _, prompt, row, *_ in draws)
    assert [draw[0] for draw in draws] == list(range(60)) and len({draw[3] for draw in draws}) == 60
    assert draws == drawn(Tasks(ROWS), 60)
    assert [draw[1] for draw in draws] != [draw[1] for draw in drawn(Tasks(ROWS, seed=1), 60)]


def test_iterating_is_one_unshuffled_pass_that_leaves_the_position_alone():
    tasks = Tasks(ROWS)
    assert len(tasks) == 20 and [task.prompt for task in tasks] == [row["prompt"] for row in ROWS]
    assert drawn(tasks, 5) == drawn(Tasks(ROWS), 5)


def test_a_stream_keeps_its_order_and_starts_again():
    tasks = Tasks(iter("abc"))
    assert tasks and tasks.size is None
    assert "".join(tasks.draw().prompt for _ in range(7)) == "abcabca"
    assert "".join(task.prompt for task in tasks) == "abc" and tasks.draw().prompt == "b"


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("stop", [0, 7, 20, 47])
def test_a_resumed_source_goes_on_as_an_unbroken_one(kind, stop):
    first, second = Tasks(SOURCES[kind]()), Tasks(SOURCES[kind]())
    drawn(first, stop)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert drawn(second, 30) == drawn(first, 30)


@pytest.mark.parametrize("other", [Tasks(ROWS[1:]), Tasks(ROWS[::-1]), Tasks(ROWS, seed=1), Tasks(endless)])
def test_a_position_does_not_load_against_changed_data(other):
    with pytest.raises(InputError, match="has changed"):
        other.load_state_dict(Tasks(ROWS).state_dict())


@pytest.mark.parametrize("source", [ROWS, endless])
def test_tasks_travel_to_another_process_with_their_position(source):
    tasks = Tasks(source, [lambda completions: [7]])
    task = cloudpickle.loads(cloudpickle.dumps(tasks.draw()))
    assert task.rubric.submit(completions=[""]).result().total == [7]
    assert drawn(cloudpickle.loads(cloudpickle.dumps(tasks)), 30) == drawn(tasks, 30)


@pytest.mark.parametrize("header", ["prompt,answer", "Question,Answer", "PROBLEM, ANSWER"])
def test_headers_are_found_in_any_letter_case(tmp_path, header):
    (tmp_path / "a.csv").write_text(f"{header}\nq,007\n")
    task = Tasks(tmp_path / "a.csv", [needs_answer]).draw()
    assert (task.prompt, task.row) == ("q", {"answer": "007"}) and task.origin.endswith("a.csv, line 2")


def test_columns_can_be_chosen_and_renamed():
    rows = [{"Input": "q", "prompt": "p", "Gold": 1}]
    task = Tasks(rows, [needs_answer], prompt_column="input", columns={"gold": "answer"}).draw()
    assert (task.prompt, task.row) == ("q", {"prompt": "p", "answer": 1})


def test_a_reward_can_name_the_prompt_column():
    task = Tasks([{"Question": "q"}], [lambda question: 0]).draw()
    assert (task.prompt, task.row) == ("q", {"question": "q"})


def test_only_an_env_can_do_without_a_prompt():
    assert Tasks([{"target": 3}], env=object).draw().prompt is None
    with pytest.raises(InputError, match=r'row 1: no "prompt" column \(found: target\)'):
        Tasks([{"target": 3}])


@pytest.mark.parametrize(
    "prompt",
    [None, " ", 7, [], ["hi"], {"role": "user"}, [{"role": "user"}], [{"role": "User", "content": "a"}], "\ud83d"],
    ids=ascii,
)
def test_a_malformed_prompt_is_refused_at_once_with_its_line(tmp_path, prompt):
    (tmp_path / "a.jsonl").write_text('{"prompt": "fine"}\n\n' + json.dumps({"prompt": prompt}))
    with pytest.raises(InputError, match=r'a\.jsonl, line 3: "prompt"'):
        Tasks(tmp_path / "a.jsonl")
    stream = Tasks(iter([{"prompt": "fine"}, {"prompt": prompt}]))
    with pytest.raises(InputError, match="row 2"):
        drawn(stream, 2)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"gold": 1}, {}, 'needs_answer needs "answer"'),
        ({"Answer": 1, "ANSWER": 2}, {}, "could be any"),
        ({"answer": 1, "gold": 2}, {"columns": {"gold": "answer"}}, "two columns"),
        ({"answer": 1}, {"columns": {"gold": "x"}}, 'no "gold" column'),
        ({"answer": 1}, {"prompt_column": "input"}, 'no "input" column'),
        ({"answer": 1, "completions": 2}, {}, "name of an argument"),
    ],
)
def test_columns_that_do_not_fit_are_refused(row, options, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        Tasks([{"prompt": "q"} | row], [needs_answer], **options)


def test_editing_a_task_does_not_change_the_data():
    tasks = Tasks([{"prompt": [{"role": "user", "content": "q", "tool_calls": None}], "tests": [1]}])
    task = tasks.draw()
    task.prompt.append("more")
    task.row["tests"].clear()
    assert drawn(tasks, 1)[0][1:3] == ([{"role": "user", "content": "q"}], {"tests": [1]})


def test_a_prompt_can_be_optional_without_an_env():
    task = Tasks([{"word": "cat"}], prompt_optional=True).draw()
    assert (task.prompt, task.row, task.env) == (None, {"word": "cat"}, None)


def test_an_env_is_given_as_what_makes_it():
    with pytest.raises(InputError, match="such as its class"):
        Tasks(["go"], env=object())


@pytest.mark.parametrize("kind", ["list", "finite generator", "finite generator function"])
def test_a_row_keeps_its_key_in_every_epoch_and_after_resuming(kind):
    first, resumed = Tasks(SOURCES[kind]()), Tasks(SOURCES[kind]())
    seen = [first.draw() for _ in range(47)]
    resumed.load_state_dict(first.state_dict())
    seen += [*(resumed.draw() for _ in range(20)), *first]
    assert len({(task.key, task.prompt) for task in seen}) == len({task.key for task in seen}) == len(ROWS)


def test_rows_with_the_same_text_have_their_own_keys():
    assert len({task.key for task in Tasks(["q", "q"])}) == 2
