import json
import random

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scripted import ScriptedEngine
from tabular import row
from tiny import tiny_policy, tiny_tokenizer
from tiny_vision import noise, tiny_vision_policy
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import rlkit
from rlkit.data import from_rows
from rlkit.engines import Generation
from rlkit.episodes import Call, ModelInput, Trace, to_rows
from rlkit.report.folder import read_run
from rlkit.tasks import Task
from rlkit.training.records import add_outcomes, episode_records, rows_to_show, step_records
from rlkit.transforms import GroupAdvantage, TruncationPenalty

TOKENIZER = tiny_tokenizer()


def call(read, wrote, tokenizer=TOKENIZER, **fields):
    read, ids = (tokenizer.encode(x) if isinstance(x, str) else x for x in (read, wrote))
    return Call(ModelInput(read), Generation(ids, [-0.5] * len(ids), [0] * len(ids), "stop"), **fields)


def records_of(*episodes, tokenizer=TOKENIZER):
    traces = [Trace(Task(0, None), number, list(calls)) for number, calls in enumerate(episodes)]
    return episode_records(from_rows([row for trace in traces for row in to_rows(trace)]), tokenizer)


def spelt_out(record, prompt):
    """What each call read and wrote, by the rules of docs/runs.md."""
    whole, tokens, found = {0: prompt}, iter(record["tokens"]), []
    for x in record["calls"]:
        before = whole[x["parent"]] if "parent" in x else whole[x["base"]][: x["shared"]] if "base" in x else ""
        found.append((before + x["input"], "".join(next(tokens) for _ in range(x["listed"])) + x.get("output", "")))
        whole[x["turn"]] = "".join(found[-1])
    return found


def test_the_second_group_shown_is_the_first_whose_scored_rewards_differ():
    rewards = [(0, 0), (1, None), (0, 1), (1, 0)]
    batch = from_rows([row("-s", group=group, reward=x) for group, pair in enumerate(rewards) for x in pair])
    assert rows_to_show(batch)["group"].tolist() == [0, 0, 2, 2]
    assert rows_to_show(batch[:4])["group"].tolist() == [0, 0, 1, 1]
    assert rows_to_show(batch[:2])["group"].tolist() == [0, 0]


@given(st.integers(0, 10**6))
def test_a_tree_of_any_shape_spells_what_each_call_read_and_wrote(seed):
    draw = random.Random(seed)

    def text():
        return "".join(draw.choices(["x", " y", "\n", "é", "😀", "<|im_start|>", "<|im_end|>"], k=draw.randint(1, 6)))

    episodes, prompt = [], text()
    for _ in range(3):
        episodes.append(texts := [(prompt + draw.choice(["", text()]), text())])
        for _ in range(draw.randrange(6)):
            read, wrote = draw.choice(texts)
            texts.append((draw.choice([read + wrote + text(), read, read + text(), text()]), text()))
    records = records_of(*([call(*pair) for pair in texts] for texts in episodes))
    assert [spelt_out(record, records[0]["calls"][0]["input"]) for record in records] == episodes


def test_a_shared_prefix_is_stored_once_and_a_branch_names_its_parent():
    system = "<|im_start|>system\nA long manual.<|im_end|>\n"
    calls = [
        call(system + "Q", "A"),
        call(system + "QA left", "L"),
        call(system + "QA right", "R"),
        call(system + "Sum up", "S"),
    ]
    records = records_of(calls, calls)
    assert json.dumps(records).count("A long manual") == 1
    assert [x.get("parent") for x in records[1]["calls"]] == [None, 1, 1, None]
    assert [x["input"] for x in records[1]["calls"]] == ["", " left", " right", "Sum up"]


def test_a_long_episode_lists_its_first_tokens_and_keeps_the_ends_of_its_texts():
    records = records_of(*[[call("q" * 20_000 + "?", "x" * 1000 + "y" * 100)]] * 2)
    first, second = (record["calls"][0] for record in records)
    assert (first["listed"], first["output"], first["input_length"]) == (1024, "y" * 76, 20_001)
    assert len(first["input"]) < 8300 and first["input"].endswith("q?") and second["input"] == ""


def test_tokens_keep_the_spaces_of_sentencepiece():
    backend = Tokenizer(models.WordLevel({"▁a": 0, "▁cat": 1, "▁sat": 2}, "▁a"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    assert records_of([call("a", "cat sat", tokenizer)], tokenizer=tokenizer)[0]["tokens"] == [" cat", " sat"]


def test_a_record_has_the_baseline_of_its_whole_group_after_shaping():
    reasons = ["length"] + ["stop"] * 11
    batch = from_rows([row("-ss", reward=float(i < 9), stop_reason=x) for i, x in enumerate(reasons)])
    records = step_records(batch, TOKENIZER)
    GroupAdvantage("none")(TruncationPenalty(3)(batch))
    add_outcomes(records, batch)
    whole = {"group_size": 12, "group_mean": 0.5, "group_min": -2, "group_max": 1}
    assert [(x["reward"], x["step_episodes"]) for x in records] == [(1, 12)] * 8
    assert records[0]["training"] == pytest.approx({"reward": -2, "advantage": -2.5} | whole)
    assert records[1]["training"] == pytest.approx({"reward": 1, "advantage": 0.5} | whole)


def logged(folder, policy, engine, tasks, steps=1):
    """A run's groups as the report has them, and its thumbnails."""
    collector = rlkit.Collector(tasks, engine, 2, num_generations=2, max_completion_length=40, max_turn_length=4)
    with rlkit.Run(folder, steps, save_steps=0) as run:
        for batch in run.steps(
            policy, collector, rlkit.Evaluator(tasks, engine, max_completion_length=40, max_turn_length=4)
        ):
            GroupAdvantage("none")(batch)
    shown = read_run(folder, 10**6)
    return shown["groups"], shown["thumbnails"]


def test_an_agents_roles_and_untrained_calls_reach_the_report_as_one_episode(tmp_path):
    wins = iter([1.0, 0.0] * 9)

    async def agent(task, endpoint):
        history = [*task.prompt, await endpoint.as_role("solver").achat(task.prompt)]
        await endpoint.as_role("judge").achat("Rate it")
        await endpoint.as_role("judge", trained=False).achat("Sum up")
        await endpoint.as_role("solver").achat([*history, {"role": "user", "content": "Sure?"}])
        return {"solver": (won := next(wins)), "judge": 3 - won}

    policy = tiny_policy()
    groups, _ = logged(
        tmp_path, policy, ScriptedEngine(policy, lambda _: "ok"), rlkit.Tasks([{"prompt": "Go"}], agent=agent)
    )
    assert [len(group["episodes"]) for group in groups["training"]] == [2, 2]
    for group in (*groups["training"], *groups["held out"]):
        assert group["rendered"] == TOKENIZER.apply_chat_template(
            [{"role": "user", "content": "Go"}], add_generation_prompt=True, tokenize=False
        )
        for episode in group["episodes"]:
            calls = [
                (x["role"], x["parent"], x["trained"], "".join(x["tokens"]) + x["output"]) for x in episode["calls"]
            ]
            shape = [("solver", 0, True), ("judge", 0, True), ("judge", 0, False), ("solver", 1, True)]
            assert calls == [(*x, "ok<|im_end|>") for x in shape]
            assert {"assistant judge", "assistant solver"} <= {turn["role"] for turn in episode["turns"]}
    for group in groups["training"]:
        judges = [x for episode in group["episodes"] for x in episode["scores"] if x["role"] == "judge"]
        mean = sum(x["reward"] for x in judges) / 2
        assert mean >= 2 and [x["training"]["advantage"] for x in judges] == [x["reward"] - mean for x in judges]


def test_each_picture_is_stored_once_and_small(tmp_path):
    policy, large, small = tiny_vision_policy(), noise(0, 600, 300), noise(1)
    rows = [{"prompt": "Which?", "images": [large, small]}, {"prompt": "And?", "images": [large]}]
    tasks = rlkit.Tasks(rows, lambda completions: [0] * len(completions), shuffle=False)
    groups, thumbnails = logged(tmp_path, policy, rlkit.LocalEngine(policy), tasks, steps=2)
    assert sorted(Image.open(path).size for path in (tmp_path / "thumbnails").iterdir()) == [(24, 16), (256, 128)]
    both, one = groups["training"][:2]
    names = both["prompt"][0]["pictures"]
    assert names == both["episodes"][1]["calls"][0]["pictures"] and sorted(names) == sorted(thumbnails)
    assert one["prompt"][0]["pictures"] == names[:1] and both["rendered"].count("<image>[×") >= 2
