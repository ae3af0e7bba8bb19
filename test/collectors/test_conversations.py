import json
import re
from pathlib import Path

import pytest
from tiny import CHATML, tiny_tokenizer

from rlkit import ConversationCollector, Conversations, InputError
from rlkit.data import column, validate
from rlkit.envs import calculator_demonstrations

END = "<|im_end|>"
DROPS_ALL = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
DROPS_EARLIER = CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
OPENS_REASONING = DROPS_ALL.replace("assistant\n{% endif", "assistant\n<think>{% endif")


def chat(*contents, first=0):
    return [{"role": ("user", "assistant")[(first + i) % 2], "content": text} for i, text in enumerate(contents)]


def asked(*contents):
    return tiny_tokenizer().apply_chat_template(chat(*contents), tokenize=False, add_generation_prompt=True)


def shown(row, tokenizer=None, pairs=False, **settings):
    """Each row's text, with its sampled runs in « »."""
    tokenizer = tokenizer or tiny_tokenizer()
    batch = ConversationCollector(Conversations([row], pairs=pairs), tokenizer, **settings).once()
    validate(batch)
    return [
        "".join(
            f"«{tokenizer.decode([i])}»" if sampled else tokenizer.decode([i])
            for i, sampled in zip(ids[:length], mask, strict=False)
        ).replace("»«", "")
        for ids, mask, length in zip(
            *(column(batch, key) for key in [("tokens", "id"), ("tokens", "sampled"), "length"]), strict=True
        )
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("Q", "A")},
        {"messages": chat("Q", "A", "thanks"), "prompt": "unused"},
        {"prompt": chat("Q"), "completion": chat("A", first=1)},
        {"prompt": chat("Q"), "completion": "A"},
        {"Question": "Q", "Completion": "A"},
    ],
)
def test_every_form_trains_the_reply_and_its_end_token(row):
    assert shown(row) == [f"{asked('Q')}«A{END}»"]


def test_assistant_turns_are_trained_unless_they_belong_to_the_prompt():
    both = asked("Q", "A", "R").replace(f"A{END}", f"«A{END}»")
    assert shown({"messages": chat("Q", "A", "R", "B")}) == [f"{both}«B{END}»"]
    assert shown({"prompt": chat("Q", "A", "R"), "completion": "B"}) == [f"{asked('Q', 'A', 'R')}«B{END}»"]
    assert shown({"prompt": chat("Q", "So: "), "completion": "B"}) == [f"{asked('Q')}So: «B{END}»"]


def test_a_raw_prompt_keeps_its_own_tokens_where_the_reply_would_merge_with_it():
    assert shown({"prompt": "a", "completion": "b"}, raw_prompts=True) == [f"a«b{END}»"]
    assert shown({"prompt": "a", "completion": f"c{END}"}, tiny_tokenizer(None)) == [f"a«c{END}»"]


@pytest.mark.parametrize(
    ("template", "opening"), [(DROPS_ALL, "«<think>"), (DROPS_EARLIER, "«<think>"), (OPENS_REASONING, "<think>«")]
)
def test_reasoning_is_trained_in_its_own_turn_and_absent_from_later_contexts(template, opening):
    row = {"messages": chat("Q", "<think>x</think>A", "R", "<think>y</think>B")}
    assert shown(row, tiny_tokenizer(template)) == [
        f"{asked('Q')}{opening}x</think>A{END}»",
        f"{asked('Q', 'A', 'R')}{opening}y</think>B{END}»",
    ]


def test_a_reply_without_reasoning_closes_the_block_that_the_template_opened():
    assert shown({"messages": chat("Q", "A")}, tiny_tokenizer(OPENS_REASONING)) == [
        f"{asked('Q')}<think>«</think>A{END}»"
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("qwen2_5", END),
        ("qwen3", END),
        ("qwen3_thinking_2507", END),
        ("llama3_1", "<|eot_id|>"),
        ("gemma3", "<end_of_turn>"),
        ("phi3", "<|end|>"),
        ("mistral_7b_v0_3", END),
        ("deepseek_r1_distill", "<｜end▁of▁sentence｜>"),
    ],
)
def test_published_templates_give_each_turn_the_context_of_generation(name, end):
    trl = pytest.importorskip("trl")
    tokenizer = tiny_tokenizer((Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8"))
    tokenizer.add_special_tokens({"bos_token": "<|endoftext|>"})
    tokenizer.add_tokens(sorted({end, *re.findall("<｜.+?｜>", tokenizer.chat_template)}), special_tokens=True)
    messages = chat("Q", "<think>\nxx\n</think>\n\nAA", "R", "<think>\nyy\n</think>\n\nBB")
    turns = [
        (re.sub("[«»]", "", row[: match.start()]), match[1])
        for row in shown({"messages": messages}, tokenizer)
        for match in re.finditer("«(.*?)»", row, re.DOTALL)
    ]
    for i, (context, turn) in zip((1, 3), turns, strict=True):
        assert context == tokenizer.apply_chat_template(messages[:i], tokenize=False, add_generation_prompt=True)
        opened = "<think>\n" if context.endswith("<think>\n") else ""
        assert opened + turn.lstrip() == messages[i]["content"] + end


def test_tool_calls_are_trained_and_their_results_are_not():
    row = next(calculator_demonstrations(1))
    function, result = row["messages"][1]["tool_calls"][0]["function"], row["messages"][2]["content"]
    (text,) = shown(row)
    assert re.findall("«(.*?)»", text) == [f"<tool_call>{json.dumps(function)}</tool_call>{END}", result + END]
    assert f"<tool_response>\n{result}\n</tool_response>" in text
    function["arguments"] = json.dumps(function["arguments"])
    assert shown(row | {"tools": json.dumps(row["tools"])}) == [text]
    with pytest.raises(InputError, match=r"row 1: .*does not show the call of calculator"):
        shown({"messages": row["messages"]})


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": chat("Q"), "chosen": chat("A", first=1), "rejected": chat("B", first=1)},
        {"chosen": chat("Q", "A"), "rejected": chat("Q", "B")},
        {"prompt": "Q", "chosen": chat("Q", "A"), "rejected": chat("Q", "B"), "messages": chat("Q", "A")},
    ],
)
def test_every_form_of_a_pair_gives_two_episodes_of_one_group(row):
    assert shown(row, pairs=True) == [f"{asked('Q')}«{reply}{END}»" for reply in "AB"]
    batch = next(ConversationCollector(Conversations([row], pairs=True), tiny_tokenizer(), 2))
    assert [column(batch, key) for key in ("group", "episode", "reward")] == [[0, 0, 1, 1], [0, 1, 2, 3], [1, 0, 1, 0]]


def test_an_implicit_prompt_is_the_shared_start():
    row = {"chosen": "It is green.", "rejected": "It is grey."}
    assert shown(row, pairs=True) == [f"It is« green.{END}»", f"It is« grey.{END}»"]
    row = {"chosen": chat("Q", "A", "R", "B"), "rejected": chat("Q", "A", "R", "C")}
    assert shown(row, pairs=True) == [f"{asked('Q', 'A', 'R')}«{reply}{END}»" for reply in "BC"]


def test_a_pair_with_a_long_side_is_skipped_whole_and_counted(caplog):
    rows = [{"prompt": "Q", "chosen": "A", "rejected": "B" * size} for size in (2, 3, 2)]
    data = Conversations(rows, pairs=True, shuffle=False)
    collector = ConversationCollector(data, tiny_tokenizer(None), 2, max_length=4)
    assert column(next(collector), "group") == [0, 0, 2, 2]
    assert collector.metrics == {"prompts/skipped": 1}
    assert "row 2 has 5 tokens" in caplog.text
    with pytest.raises(InputError, match="Every conversation is too long"):
        next(ConversationCollector(data, tiny_tokenizer(None), max_length=3))


def test_a_restored_collector_gives_the_same_batches():
    rows = [{"prompt": f"Q{i}", "completion": "A"} for i in range(7)]
    first, second = (ConversationCollector(Conversations(rows, seed=3), tiny_tokenizer(), 3) for _ in range(2))
    next(first)
    second.load_state_dict(first.state_dict())
    for _ in range(4):
        assert column(next(first), ("tokens", "id")) == column(next(second), ("tokens", "id"))


@pytest.mark.parametrize(
    ("row", "pairs", "message"),
    [
        ({"text": "x"}, False, r'needs "messages".*found: text'),
        ({"messages": chat("Q")}, False, "an assistant message"),
        ({"messages": [{"from": "human"}]}, False, 'without a "role"'),
        ({"messages": chat("Q", "A"), "tools": "{"}, False, "JSON schemas"),
        ({"messages": [*chat("Q"), {"role": "assistant", "tool_calls": [1]}]}, False, "a tool call"),
        ({"messages": chat("Q", "A") + chat("B", first=1)}, False, "follow each other"),
        ({"prompt": "Q", "completion": ""}, False, '"completion" is empty'),
        ({"prompt": "Q", "chosen": "A"}, True, '"chosen" and "rejected"'),
        ({"chosen": chat("Q", "A"), "rejected": chat("R", "A")}, True, "the same messages"),
        ({"chosen": "A", "rejected": "B"}, True, "no prompt"),
    ],
)
def test_an_error_names_the_file_and_the_line(tmp_path, row, pairs, message):
    good = {"prompt": "Q", "completion": "A", "chosen": "A", "rejected": "B"}
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(good)}\n\n{json.dumps(row)}\n")
    with pytest.raises(InputError, match=rf"rows.jsonl, line 3: .*{message}"):
        ConversationCollector(Conversations(tmp_path / "rows.jsonl", pairs=pairs), tiny_tokenizer()).once()


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": 0.0}, {"train": False}, {"training": False}, {"loss": 0}])
def test_a_reply_with_no_weight_is_context_only(mark):
    messages = chat("Q", "A", "R", "B", "S", "C")
    messages[1] |= mark
    messages[3] |= {"weight": 1}
    messages[5] |= mark
    assert shown({"messages": messages}) == [f"{asked('Q', 'A', 'R')}«B{END}»"]
    with pytest.raises(InputError, match="none is trained"):
        shown({"messages": messages[:2]})
    with pytest.raises(InputError, match="must be 0 or 1"):
        shown({"messages": [messages[0], messages[3] | {"weight": 0.5}]})


def test_a_rows_own_system_prompt_goes_before_the_runs():
    (text,) = shown({"system": "Own.", "prompt": "Q", "completion": "A"}, system_prompt="Shared.")
    assert "Own." in text and "Shared." not in text


def test_held_out_batches_hold_every_pair_whole_with_little_padding():
    rows = [{"prompt": "Q", "chosen": "A" * size, "rejected": "B"} for size in (20_000, 3, 4, 20_000, 5)]
    batches = ConversationCollector(Conversations(rows, pairs=True), tiny_tokenizer()).batches()
    assert [len(batch) for batch in batches] == [6, 2, 2]
    assert sorted(group for batch in batches for group in column(batch, "group")) == sorted([*range(5)] * 2)
