import json

import cloudpickle
import numpy as np
import pytest

from rlkit.errors import InputError
from rlkit.rewards import math_answer
from rlkit.tasks import Tasks
from rlkit.tasks.layouts import trl_columns


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def sharegpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


ASKED = chat(("user", "6*7?"))
VERL = {"prompt": ASKED, "reward_model": {"style": "rule", "ground_truth": "42"}, "extra_info": {"q": ["6*7?"]}}
FUNCTION = {"name": "sky", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": FUNCTION}]


@pytest.mark.parametrize(
    ("row", "options", "prompt"),
    [
        (VERL, {}, ASKED),
        (VERL, {"columns": {"reward_model.ground_truth": "answer"}}, ASKED),
        (VERL, {"columns": {"reward_model": "answer"}}, ASKED),
        (VERL, {"prompt_column": "extra_info.q.0"}, "6*7?"),
        (VERL | {"prompt": repr(ASKED)}, {}, ASKED),
        (VERL | {"prompt": np.array(ASKED)}, {}, ASKED),
        (VERL | {"reward_model": json.dumps(VERL["reward_model"])}, {}, ASKED),
        ({"prompt": "6*7?", "reward_model.ground_truth": 42}, {}, "6*7?"),
        ({"a": {"q": "6*7?", "n": [1, 42]}}, {"columns": {"a.q": "prompt", "a.n.-1": "answer"}}, "6*7?"),
        ({"conversations": sharegpt(("human", "6*7?"), ("gpt", "Answer: 42"))}, {}, ASKED),
        ({"x": sharegpt(("human", "6*7?"), ("gpt", "42"))}, {"prompt_column": "x"}, ASKED),
        ({"messages": chat(("user", "6*7?"), ("assistant", "42"))}, {}, ASKED),
        ({"messages": json.dumps(ASKED), "answer": 42}, {}, ASKED),
        ({"instruction": "Multiply.", "input": "6*7", "output": "42"}, {}, "Multiply.\n\n6*7"),
        ({"Instruction": "6*7?", "Input": "", "Output": "42"}, {}, "6*7?"),
        ({"instruction": "Square.", "input": 0, "answer": 42}, {"prompt_column": "instruction"}, "Square.\n\n0"),
        ({"instruction": "Do", "context": "it", "answer": 42}, {"columns": {"instruction": "prompt"}}, "Do\n\nit"),
        ({"instruction": "6*7?", "input": "id 3", "output": 42}, {"columns": {"input": "id"}}, "6*7?"),
        ({"prompt": "6*7?", "input": "stdin", "answer": 42}, {}, "6*7?"),
        (
            {"instruction": "6*7?", "history": [["Hi", "Hello"]], "output": "42"},
            {},
            chat(("user", "Hi"), ("assistant", "Hello"), ("user", "6*7?")),
        ),
    ],
)
def test_each_layout_gives_its_prompt_and_its_answer(row, options, prompt):
    for source in [row], lambda: [row]:
        task = cloudpickle.loads(cloudpickle.dumps(Tasks(source, [math_answer], **options))).draw()
        assert task.prompt == prompt
        assert math_answer(["42", "41"], [task.row["answer"]] * 2) == [1, 0]


def test_a_dotted_column_leaves_its_parent_and_says_what_there_is():
    columns = {"reward_model.ground_truth": "answer"}
    tasks = list(Tasks([VERL | {"reward_model": None}, VERL], columns=columns))
    assert [task.row["answer"] for task in tasks] == [None, "42"] and tasks[1].row["reward_model"]["style"] == "rule"
    with pytest.raises(InputError, match=r'no "reward_model.gold" column .*reward_model.ground_truth'):
        Tasks([VERL], columns={"reward_model.gold": "answer"})


@pytest.mark.parametrize("tools", [TOOLS, [FUNCTION], json.dumps([FUNCTION]), [json.dumps(TOOLS[0])]])
def test_system_and_tools_columns_reach_the_task(tools):
    rows = [{"prompt": "a", "System": "Be brief.", "tools": tools}, {"prompt": "b", "System": "", "tools": ""}]
    got = [(task.system_prompt, task.tools) for task in Tasks(rows, system_prompt="Default.")]
    assert got == [("Be brief.", TOOLS), ("Default.", None)]
    renamed = Tasks(rows[:1], columns={"System": "os", "tools": "kit"}).draw()
    assert (renamed.system_prompt, renamed.tools) == (None, None)


@pytest.mark.parametrize(
    ("row", "why"),
    [
        ({"prompt": "q", "tools": ["sky"]}, "JSON schemas"),
        ({"prompt": "q", "system": 3}, "must be text"),
        ({"prompt": chat(("system", "A"), ("user", "q")), "system": "B"}, "differs"),
        ({"instruction": "q", "history": ["a"]}, "pairs"),
        ({"conversations": sharegpt(("human", "q"), ("function_call", "sky()"))}, "function_call"),
    ],
)
def test_what_cannot_reach_the_prompt_is_refused(row, why):
    with pytest.raises(InputError, match=f"row 1: .*{why}"):
        Tasks([row])


def test_an_env_keeps_the_columns_that_it_reads_in_its_own_way():
    for row in {"instruction": "Go", "tools": ["saw"], "system": 3}, {"messages": 3}:
        assert Tasks([row], env=object).draw().row == row


def test_sharegpt_and_alpaca_become_the_columns_of_trl():
    turns = [("system", "S"), ("human", "q"), ("function_call", '{"name": "sky", "arguments": {"day": 1}}')]
    calls = [{"type": "function", "function": {"name": "sky", "arguments": {"day": 1}}}]
    assert trl_columns({"conversations": sharegpt(*turns, ("observation", "blue"), ("gpt", "a"))})["messages"] == [
        *chat(("system", "S"), ("user", "q")),
        {"role": "assistant", "content": "", "tool_calls": calls},
        *chat(("tool", "blue"), ("assistant", "a")),
    ]
    good, bad = sharegpt(("gpt", "42"), ("gpt", "41"))
    pair = trl_columns({"conversations": sharegpt(("human", "6*7?")), "chosen": good, "rejected": bad})
    assert [pair["chosen"], pair["rejected"]] == [ASKED + chat(("assistant", n)) for n in ("42", "41")]
    assert trl_columns({"Output": "42"}) == {"completion": "42"}
