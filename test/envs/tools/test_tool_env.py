import asyncio
import functools
import sys
import threading
from typing import Literal

import cloudpickle
import pytest
from transformers.utils import get_json_schema

from rlkit import background
from rlkit.envs import Task, Tool, ToolEnv, ToolError
from rlkit.errors import InputError


def start(env, *calls):
    tool_calls = [{"type": "function", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return background.run_async(env.step({"role": "assistant", "content": "", "tool_calls": tool_calls}))


def answer(env, name, **arguments):
    return start(env, (name, arguments)).result(20).messages[0]["content"]


def add(a: int, b: int = 1) -> int:
    return a + b


def test_a_documented_function_gets_the_schema_that_transformers_gives_it():
    def weather(city: str, days: list[int], unit: Literal["C", "F"]):
        """Look up the forecast.

        Args:
            city: Where.
            days: When.
            unit: The scale.
        """

    assert Tool.from_function(weather).schema == get_json_schema(weather)


def test_neither_a_docstring_nor_types_are_needed():
    def find(json, _id: int = 3):
        return [json, _id]

    assert Tool.from_function(find).parameters == {
        "type": "object",
        "properties": {"json": {}, "_id": {"type": "integer", "default": 3}},
        "required": ["json"],
    }
    assert answer(ToolEnv([find]), "find", json={"é": None}) == '[{"é": null}, 3]'


def test_calls_are_answered_in_order_and_counted_until_a_turn_has_none():
    async def shout(text: str):
        return text.upper()

    env = ToolEnv([add, shout])
    assert env().reset(Task(0, "Hi")) == "Hi"
    step = start(env, ("shout", {"text": "a"}), ("add", {"a": "2"}), ("sub", {})).result(20)
    assert step.messages == [
        {"role": "tool", "name": "shout", "content": "A"},
        {"role": "tool", "name": "add", "content": "3"},
        {"role": "tool", "name": "sub", "content": "Error: There is no tool sub. The tools are: add, shout."},
    ]
    assert not step.done and step.metrics == {"tools/call_frequency": 3, "tools/failure_frequency": 1}
    last = start(env).result(20)
    assert last.done and last.metrics == {"tools/call_frequency": 0, "tools/failure_frequency": 0}


@pytest.mark.parametrize("arguments, named", [({}, "a:"), ({"a": "x"}, "a:"), ({"a": 1, "c": 2}, "c:")])
def test_bad_arguments_are_named(arguments, named):
    assert answer(ToolEnv([add]), "add", **arguments).startswith(f"Error: Bad arguments for add. {named}")


def test_the_model_cannot_set_an_argument_that_the_user_bound():
    env = ToolEnv([functools.partial(add, b=10)])
    assert answer(env, "add", a=1) == "11"
    assert answer(env, "add", a=1, b=0).startswith("Error: Bad arguments")


@pytest.mark.parametrize(
    "error", [KeyError("k"), ToolError("no"), SystemExit(0), StopIteration(), TimeoutError(), asyncio.CancelledError()]
)
def test_whatever_a_tool_raises_is_an_error_message(error):
    def plain():
        raise error

    async def awaited():
        raise error

    env = ToolEnv([plain, awaited, add])
    for name in ("plain", "awaited"):
        assert answer(env, name).startswith("Error: ")
    assert answer(env, "add", a=1) == "2"


def test_a_hanging_tool_times_out_and_an_async_one_is_cancelled():
    release, cancelled = threading.Event(), threading.Event()

    def plain():
        release.wait()

    async def awaited():
        try:
            await asyncio.sleep(100)
        finally:
            cancelled.set()

    env = ToolEnv([plain, awaited], timeout=0.1)
    for name in ("plain", "awaited"):
        assert answer(env, name) == f"Error: {name} gave no result within 0.1 s."
    assert cancelled.wait(10)
    release.set()


def test_a_cancelled_step_runs_no_further_call():
    started, cancelled, later = threading.Event(), threading.Event(), threading.Event()

    async def first():
        started.set()
        try:
            await asyncio.sleep(100)
        finally:
            cancelled.set()

    def second():
        later.set()

    step = start(ToolEnv([first, second]), ("first", {}), ("second", {}))
    assert started.wait(10) and step.cancel() and cancelled.wait(10)
    assert not later.wait(0.1)


def test_a_blocked_tool_holds_up_only_its_episode():
    release = threading.Event()

    def wait():
        return release.wait()

    env = ToolEnv([wait, add])
    blocked = start(env, ("wait", {}))
    assert answer(env, "add", a=1) == "2" and not blocked.done()
    release.set()
    assert blocked.result(20).messages[0]["content"] == "true"


def test_output_is_bounded_and_can_be_encoded():
    def flood():
        return "\ud800bc" + "x" * 1000 + "end"

    assert answer(ToolEnv([flood], max_output_chars=6), "flood") == "?bc\n[1000 characters cut]\nend"


def test_the_env_can_be_pickled():
    def double(n: int):
        return 2 * n

    assert answer(cloudpickle.loads(cloudpickle.dumps(ToolEnv([double])))(), "double", n=4) == "8"


def needs_a_thread(thread: threading.Thread):
    return thread


@pytest.mark.parametrize(
    "tools, message",
    [
        ([], "at least one"),
        ([add, add], "Two tools"),
        ([lambda: 1], "needs a name"),
        (["add"], "must be a function"),
        ([sys.exit], "no JSON schema"),
        ([needs_a_thread], "no JSON schema"),
    ],
)
def test_unusable_tools_are_refused(tools, message):
    with pytest.raises(InputError, match=message):
        ToolEnv(tools)
