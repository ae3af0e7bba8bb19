"""Rewards that were written for verl and for open-r1, unchanged."""

import asyncio
import functools
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import ScriptedEngine
from tiny import tiny_policy

import rlkit
from rlkit.errors import InputError, RunError
from rlkit.message_text import MessageText
from rlkit.rewards import Rubric


def evaluate(tasks, says="It is #### 4"):
    return rlkit.Evaluator(tasks, ScriptedEngine(tiny_policy(), lambda _: says), num_generations=2)()


@pytest.fixture
def parquet(tmp_path):
    pyarrow, files = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [
        {"data_source": source, "prompt": [{"role": "user", "content": "2 + 2?"}], "ability": "math"}
        | {"reward_model": {"style": "rule", "ground_truth": truth}, "extra_info": {"split": "test", "index": i}}
        for i, (source, truth) in enumerate([("openai/gsm8k", "4"), ("openai/gsm8k", "5"), ("aime", "4")])
    ]
    files.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "test.parquet")
    return tmp_path / "test.parquet"


def test_verls_files_and_reward_give_metrics_for_each_source(parquet):
    seen = []

    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        seen.append((data_source, solution_str, ground_truth, extra_info["index"]))
        guess = solution_str.split("#### ")[-1]
        return {"score": 1.0 if guess == ground_truth else -1.0, "acc": guess == ground_truth, "pred": guess}

    metrics, batch = evaluate(rlkit.Tasks(parquet, compute_score))
    assert seen[::2] == [
        (source, "It is #### 4", truth, i)
        for i, (source, truth) in enumerate([("openai/gsm8k", "4"), ("openai/gsm8k", "5"), ("aime", "4")])
    ]
    assert (metrics["tasks/openai/gsm8k/reward"], metrics["tasks/aime/reward"]) == (0, 1)
    assert metrics["rewards/compute_score/acc"] == pytest.approx(2 / 3)
    assert list(batch["compute_score/pred"]) == ["4"] * 6


async def awaits(data_source, solution_str, ground_truth, extra_info):
    await asyncio.sleep(0)
    return solution_str.endswith(ground_truth)


def for_one_source(solution_str, ground_truth, method="strict", score=1.0):
    return score * solution_str.endswith(ground_truth)


def takes_all(solution_str, **kwargs):
    assert sorted(kwargs) == ["data_source", "extra_info", "ground_truth"]
    return solution_str.endswith(kwargs["ground_truth"])


@pytest.mark.parametrize(
    ("reward", "score"), [(awaits, 1), (takes_all, 1), (functools.partial(for_one_source, score=3), 3)]
)
def test_verls_other_signatures(reward, score, parquet):
    rubric = pickle.loads(pickle.dumps(Rubric([reward])))
    assert evaluate(rlkit.Tasks(parquet, rubric))[1]["reward"].tolist() == [score, score, 0, 0, score, score]


def test_what_a_reward_of_verl_lacks_is_named():
    with pytest.raises(InputError, match='awaits needs "data_source"'):
        rlkit.Tasks([{"prompt": "a", "ground_truth": "4"}], awaits)
    with pytest.raises(RunError, match='without "score"'):
        evaluate(rlkit.Tasks([{"prompt": "a"}], lambda solution_str: {"acc": 1}))


@pytest.mark.parametrize("says", ["<think>a</think>4", ""])
def test_text_prompts_serve_rewards_that_take_strings_and_those_that_take_messages(says):
    def strings(prompts, completions, **_):
        return [
            isinstance(x, str) and (prompt, x) == ("Q", says) for prompt, x in zip(prompts, completions, strict=True)
        ]

    def messages(prompts, completions, **_):
        assert [prompts[0][i]["content"] for i in (0, 1, -1)] == ["Be brief.", "Q", "Q"]
        return [x[0]["content"] == x[-1].get("content") == says and x[0]["role"] == "assistant" for x in completions]

    tasks = rlkit.Tasks([{"problem": "Q"}], [strings, messages], system_prompt="Be brief.")
    assert evaluate(tasks, says)[1]["reward"].tolist() == [2, 2]


@given(st.text(min_size=2, max_size=5), st.integers(-2, 1) | st.slices(5))
def test_that_text_is_indexed_as_any_string_also_in_another_process(text, index):
    sent = pickle.loads(pickle.dumps(MessageText.of(text, [{"content": text}])))
    assert sent[index] == text[index] and sent[0][0] == text[0] and sent[0]["content"] == text
