"""Held-out numbers say what they count, and failing raises none."""

import json
import math
import random
from unittest import mock

import pytest
import torch
import yaml
from launch import lines, tiny_flags
from scripted import ScriptedEngine
from tiny import ragged_batch, tiny_policy

import rlkit
from rlkit import Evaluator, Run, Step, Tasks
from rlkit.cli.main import main
from rlkit.data import from_rows, trim
from rlkit.envs import Mixture
from rlkit.objectives import SequenceMean
from rlkit.report.folder import read_run
from rlkit.rewards import Rubric, math_answer, think_format
from rlkit.training import HeldOutLoss
from rlkit.training.exports import held_out_score

ROWS = [{"prompt": f"Row {i}", "right": i % 10 < 3} for i in range(40)]


@pytest.fixture(scope="module")
def engine():
    return ScriptedEngine(tiny_policy(), lambda prompt: "<think>Hm.</think>\\boxed{7}")


def headline(evaluator, folder, capsys):
    with Run(folder) as run:
        return run.evaluate(evaluator), capsys.readouterr().out


def test_a_format_reward_is_not_taken_for_accuracy(engine, tmp_path, capsys):
    tasks = Tasks([{"prompt": "2+2?", "answer": "4"}] * 5, [math_answer, think_format])
    metrics, said = headline(Evaluator(tasks, engine, num_generations=2), tmp_path, capsys)
    assert "math_answer accuracy 0.0% (pass@2 0.0%), think_format accuracy 100.0% (pass@2 100.0%), reward 1.000" in said
    assert (metrics["rewards/math_answer/pass@1"], metrics["rewards/think_format/pass@1"]) == (0, 1)
    assert not [name for name in metrics if name.startswith("pass@")]


def gives_none(right):
    return [1.0 if x else None for x in right]


def raises(right):
    return [1 / x for x in right]


class GivesNone:
    def reset(self, task):
        self.right = task.row["right"]
        return task.prompt

    def step(self, message):
        return Step(reward=1.0 if self.right else None, done=True)


class Raises(GivesNone):
    def step(self, message):
        return Step(reward=1 / self.right, done=True)


class NeverStarts(Raises):
    def reset(self, task):
        return super().reset(task) * int(1 / self.right)


@pytest.mark.parametrize("judge", [gives_none, raises, GivesNone, Raises, NeverStarts])
def test_what_was_not_scored_counts_as_failed_and_is_named(judge, engine, tmp_path, capsys):
    name, tasks = ("env", Tasks(ROWS, env=judge)) if isinstance(judge, type) else (judge.__name__, Tasks(ROWS, judge))
    metrics, said = headline(Evaluator(tasks, engine), tmp_path, capsys)
    assert f"{name} accuracy 30.0%" in said and f"40 prompts). 28 of 40 episodes were not scored by {name}" in said
    assert (held_out_score(metrics), metrics["pass@1"], metrics[f"rewards/{name}/missing"]) == (0.3, 0.3, 0.7)
    assert "28 of 40 episodes were not scored" in read_run(tmp_path, 10**6)["unscored"][0]


@pytest.mark.parametrize("seed", range(5))
def test_failing_never_raises_a_score(seed, engine):
    """Whatever the signs of values and weights, beside another reward, and after resuming."""
    rng, hidden = random.Random(seed), set()
    rows = [{"prompt": "a", "marks": [rng.choice([-1, 1]) for _ in range(4)], "row": i} for i in range(4)]

    def judge(marks, row):
        return [None if (row[0], i) in hidden else mark for i, mark in enumerate(marks[0])]

    def form(completions):
        return [0.5] * len(completions)

    weight = (-1) ** seed * 2.0
    tasks = Tasks(rows, Rubric([judge, form], [weight, 1]))
    first, resumed = (Evaluator(tasks, engine, num_generations=4) for _ in range(2))
    whole = first()[0]["reward"]
    assert whole == pytest.approx(0.5 + weight * sum(sum(row["marks"]) for row in rows) / 16)
    resumed.load_state_dict(first.state_dict())
    hidden |= {(row["row"], i) for row in rows for i, mark in enumerate(row["marks"]) if mark * weight < 0}
    metrics = resumed()[0]
    assert (metrics["reward"], metrics["unscored"]) == (pytest.approx(whole), len(hidden))
    hidden |= {(rng.randrange(4), rng.randrange(4)) for _ in range(5)}
    assert resumed()[0]["reward"] <= whole


def test_in_a_mixture_a_reward_counts_only_where_it_applies(engine):
    def always(completions):
        return [1.0]

    metrics, _ = Evaluator(Mixture({"a": Tasks(ROWS[:10], gives_none), "b": Tasks(ROWS[:10], always)}), engine)()
    expected = {"rewards/always/accuracy": 1, "rewards/gives_none/accuracy": 0.3, "unscored": 7, "pass@1": 0.65}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert (metrics["tasks/a/reward"], metrics["tasks/b/reward"]) == (0.3, 1)


def test_a_judge_that_mostly_fails_shows_in_the_warning_the_evaluation_and_the_report(model_folder, tmp_path, caplog):
    (tmp_path / "judge.py").write_text("def judge(completions):\n    return [1.0] + [None] * (len(completions) - 1)")
    settings = {"num_generations": 8, "eval_num_generations": 8, "max_steps": 10, "max_completion_length": 1}
    settings |= {"prompts_per_step": 1, "eval_data": tmp_path / "data.jsonl", "output_dir": tmp_path / "run"}
    main([*tiny_flags(model_folder, tmp_path, reward="constant", **settings), "--reward", f"{tmp_path}/judge.py:judge"])
    assert '"judge" has given no score to most completions (88% now)' in caplog.text
    last = lines(tmp_path / "run/eval.jsonl")[-1]
    assert (last["reward"], last["rewards/judge/missing"], last["rewards/constant/missing"]) == (1.125, 0.875, 0)
    assert '"judge" gave no score to 88%' in read_run(tmp_path / "run", 10**6)["unscored"][0]


def test_named_sets_have_their_own_metrics_under_the_eval_reward(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, marks in {"easy": [1, 1], "hard": [1, 0, 0], "more": [0]}.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"prompt": "a", "mark": x}) + "\n" for x in marks))
    (tmp_path / "own.py").write_text("def marked(mark):\n    return mark")
    flags = tiny_flags(model_folder, tmp_path, max_steps=1, output_dir="run", eval_reward="own.py:marked")
    main([*flags, "--eval_data", "easy=easy.jsonl", "hard=hard.jsonl", "hard=more.jsonl"])
    said = capsys.readouterr().out
    assert "  easy: marked accuracy 100.0%" in said and "  hard: marked accuracy 25.0%" in said
    monkeypatch.chdir(tmp_path / "run")
    main(["resume", ".", "--max_steps", "2"])
    last = lines("eval.jsonl")[-1]
    assert (last["step"], last["sets/easy/reward"], last["sets/hard/reward"], last["reward"]) == (2, 1, 0.25, 0.625)
    assert [(x["group"], x["task"]) for x in lines("eval/step-2.jsonl")] == [*enumerate(["easy"] * 2 + ["hard"] * 4)]
    assert [name for name in lines("metrics.jsonl")[0] if name.endswith("/std")] == ["rewards/vowels/std"]


def test_rlkit_eval_takes_named_sets_and_a_folders_held_out_split(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for name, rows in {"data/train": 3, "data/test": 2, "one": 1}.items():
        (tmp_path / f"{name}.jsonl").write_text('{"prompt": "a", "answer": "1"}\n' * rows)
    flags = ["--model", str(model_folder), "--reward", "math_answer", "--max_completion_length", "1"]
    main(["eval", *flags, "--data", "a=data", "b=one.jsonl", "--output_dir", "first"])
    main(["eval", "--config", "first/config.yaml", "--output_dir", "again"])
    (first,), (again,) = lines("first/eval.jsonl"), lines("again/eval.jsonl")
    assert (first["sets/a/prompts"], first["sets/b/prompts"]) == (2, 1) and first == again


def test_several_files_and_a_glob_are_one_set_from_any_folder(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "part=1").mkdir()
    for name in "ab":
        (tmp_path / f"part=1/{name}.jsonl").write_text(json.dumps({"prompt": name}) + "\n")
    flags = tiny_flags(model_folder, tmp_path, max_steps=1, output_dir="run", data=None, eval_data="part=1/*.jsonl")
    main([*flags, "--data", "part=1/a.jsonl", "part=1/b.jsonl"])
    monkeypatch.chdir(tmp_path / "run")
    main(["resume", ".", "--max_steps", "2"])
    assert lines("eval.jsonl")[-1]["prompts"] == 2
    assert {line["prompt"] for line in lines("rollouts.jsonl")} == {"a", "b"}
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["eval_data"] == f"{tmp_path}/part=1/*.jsonl"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--eval_data a=x.jsonl y.jsonl", "y.jsonl has no name"),
        ("--eval_reward math_answer", "--eval_reward applies only with --eval_data"),
    ],
)
def test_held_out_flags_that_cannot_apply_are_refused(flags, words, model_folder, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main([*tiny_flags(model_folder, tmp_path), *flags.split()])
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["tokens", "episodes", "pairs"])
def test_a_held_out_loss_does_not_depend_on_how_its_rows_are_batched(kind):
    policy, batch = tiny_policy(), ragged_batch(groups=5, size=2)
    batch["tokens", "ref_log_prob"] = -torch.rand(batch["tokens", "id"].shape)
    loss = (
        rlkit.DPOLoss(policy)
        if kind == "pairs"
        else rlkit.SFTLoss(policy, SequenceMean() if kind == "episodes" else None)
    )
    parts = [trim(batch[chosen]) for chosen in (batch["group"] < 1, batch["group"] >= 1)]
    assert HeldOutLoss(loss, parts)()[0] == pytest.approx(HeldOutLoss(loss, batch)()[0], rel=1e-4)


def test_a_held_out_sft_set_is_not_padded_to_its_longest_row(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    short = json.dumps({"prompt": "a", "completion": "b"}) + "\n"
    (tmp_path / "short.jsonl").write_text(short * 3)
    (tmp_path / "mixed.jsonl").write_text(short * 400 + json.dumps({"prompt": "a", "completion": "b" * 1000}) + "\n")
    with mock.patch("rlkit.training.HeldOutLoss", side_effect=HeldOutLoss) as made:
        flags = f"--model {model_folder} --data short.jsonl --max_steps 1 --output_dir run"
        main(["sft", *flags.split(), "--eval_data", "short=short.jsonl", "mixed=mixed.jsonl"])
    batches = HeldOutLoss(*made.call_args.args).batches
    assert sum(map(len, batches)) == 401 and sum(x["tokens", "id"].numel() for x in batches) < 401 * 1000 / 4
    last = lines("run/eval.jsonl")[-1]
    assert (last["sets/short/prompts"], last["sets/mixed/prompts"]) == (3, 401)
    assert last["loss"] == pytest.approx((last["sets/short/loss"] + last["sets/mixed/loss"]) / 2)


@pytest.mark.parametrize("value", ["x" * 200_000, [{"input": "x" * 2000}] * 100], ids=["text", "list"])
def test_a_long_column_is_not_logged_whole(value, tmp_path):
    row = {"tokens": {"id": [1, 2], "sampled": [False, True]}, "stop_reason": "stop", "tests": value, "small": [1]}
    batch = from_rows([row | {"reward": i} for i in range(4)])
    with Run(tmp_path, 1, save_steps=0) as run:
        list(run.steps(tiny_policy(), iter([batch]), lambda: ({"reward": math.nan}, batch)))
    for name in ("rollouts.jsonl", "eval/step-1.jsonl"):
        assert (tmp_path / name).stat().st_size < 4 * 2000
        assert "left out" in (columns := lines(tmp_path / name)[0]["columns"])["tests"] and columns["small"] == [1]
