import asyncio
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import tiny_tokenizer

from rlkit.chat import Renderer
from rlkit.chat.template import schema
from rlkit.engines import Generation
from rlkit.episodes import Call, LimitReached, ModelInput, RolloutSettings, Session, Trace, to_rows
from rlkit.tasks import Task

TOKENIZER = tiny_tokenizer()
TOOLS = [schema(a="integer", b="integer")]
CALL = '<think>ab</think><tool_call>{"name":"zqName","arguments":{"a":1,  "b":2}}</tool_call>'


def user(text):
    return {"role": "user", "content": text}


def session_saying(text="ab", **settings):
    """Its replies are spelt letter by letter, which is not how the tokenizer would spell them."""
    ids = [i for letter in text for i in TOKENIZER.encode(letter)] + [TOKENIZER.eos_token_id]
    assert ids != TOKENIZER.encode(text + TOKENIZER.eos_token)
    seeds = []

    async def generate(request):
        seeds.append(request.seed)
        await asyncio.sleep(0)
        return Generation(ids, [-1.0] * len(ids), [0] * len(ids), "stop")

    session = Session(Trace(Task(3, None), 24), Renderer(TOKENIZER), RolloutSettings(**settings), generate=generate)
    return session, ids, seeds


def chat(session, *args, **options):
    return asyncio.run(session.chat(*args, **options))


def turns_by_row(trace):
    return [sorted(set(row["tokens"]["turn"].tolist()) - {0}) for row in to_rows(trace)]


def test_a_history_that_a_client_wrote_anew_keeps_the_sampled_ids():
    session, ids, _ = session_saying(CALL)
    function = chat(session, [user("go")], TOOLS)["tool_calls"][0]["function"]
    call = {"id": "call_1", "type": "function", "function": function | {"arguments": json.dumps({"b": 2, "a": 1})}}
    history = [
        user([{"type": "text", "text": "go"}]),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "3"},
    ]
    chat(session, history, TOOLS)
    first, second = session.trace.calls
    assert second.input.ids[: len(first.input.ids) + len(ids)] == first.input.ids + ids
    assert turns_by_row(session.trace) == [[1, 2]]


@pytest.mark.parametrize(
    "edit",
    [
        lambda history: history[0].update(content="summary"),
        lambda history: history[1].update(content="other"),
        lambda history: history[1].update(content="<think>other</think>ab"),
    ],
)
def test_a_history_that_was_edited_in_place_is_read_as_it_stands_in_a_new_row(edit):
    session, _, _ = session_saying()
    history = [user("go")]
    history += [chat(session, history), user("more")]
    edit(history)
    chat(session, history)
    expected = TOKENIZER.apply_chat_template(history, add_generation_prompt=True, return_dict=False)
    assert session.trace.calls[1].input.ids == expected
    assert turns_by_row(session.trace) == [[1], [2]]


def test_a_reply_with_other_arguments_is_not_taken_for_the_sampled_one():
    session, _, _ = session_saying(CALL)
    reply = chat(session, [user("go")], TOOLS)
    reply["tool_calls"][0]["function"]["arguments"]["b"] = 5
    chat(session, [user("go"), reply, {"role": "tool", "content": "6"}], TOOLS)
    assert '"b": 5' in TOKENIZER.decode(session.trace.calls[1].input.ids)


def test_parallel_conversations_each_become_a_row_with_streams_of_their_own():
    session, _, seeds = session_saying()

    async def talk(topic):
        history = [user(topic)]
        await session.chat([*history, await session.chat(history), user("more")])

    async def both():
        await asyncio.gather(talk("x"), talk("y"))

    asyncio.run(both())
    assert turns_by_row(session.trace) == [[1, 3], [2, 4]]
    assert len(set(seeds)) == 4
    copy = pickle.loads(pickle.dumps(session.trace))
    assert copy.calls == session.trace.calls


def test_roles_share_no_row():
    session, _, _ = session_saying()
    chat(session, [user("go"), chat(session, "go", role="solver"), user("right?")], role="judge")
    assert [row["role"] for row in to_rows(session.trace)] == ["solver", "judge"]


@pytest.mark.parametrize(
    ("limit", "reason"), [({"max_turns": 1}, "max_turns"), ({"max_completion_length": 3}, "length")]
)
def test_limits_hold_over_all_conversations(limit, reason):
    session, _, _ = session_saying(**limit)
    chat(session, "one")
    with pytest.raises(LimitReached):
        chat(session, "two")
    assert (session.trace.stop_reason, len(session.trace.calls)) == (reason, 1)


TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=2)


@given(st.lists(st.tuples(st.integers(0, 9), TOKENS, TOKENS, st.booleans()), max_size=8))
def test_each_trained_token_of_any_tree_of_calls_is_in_one_row_in_its_own_context(steps):
    trace, ends, expected = Trace(Task(0, None)), [[]], []
    for turn, (parent, new, ids, trained) in enumerate(steps, 1):
        context = ends[parent % len(ends)] + new
        trace.calls.append(Call(ModelInput(context), Generation(ids), trained=trained))
        ends.append(context + ids)
        expected += [(turn, context + ids[: t + 1]) for t in range(len(ids)) if trained]
    rows = [row["tokens"] for row in to_rows(trace)]
    found = [(row["turn"][t], row["id"][: t + 1].tolist()) for row in rows for t in row["sampled"].nonzero()[0]]
    assert sorted(found) == sorted(expected)
    assert all(((row["turn"] > 0) == row["sampled"]).all() for row in rows)
