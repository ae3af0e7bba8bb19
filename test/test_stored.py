"""What each release stored opens whole. ``stored/make.py`` wrote the files, with that release's code."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from launch import final_weights, lines
from tiny import ragged_batch

import rlkit
from rlkit.cli.main import main
from rlkit.data import cat, load_batch
from rlkit.data.batch import leaves
from rlkit.report.folder import read_run

RECIPES = ["grpo", "expert-iteration", "sft"]


@pytest.fixture(params=["0.1.0"], autouse=True)
def _stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stored") / request.param, tmp_path / "stored"))


def assert_is_the_stored_batch(batch):
    batch, expected = leaves(batch), leaves(rlkit.GroupAdvantage()(ragged_batch()))
    for key in [("tokens", "id"), ("tokens", "sampled"), ("tokens", "advantage"), ("reward",), ("episode",), ("part",)]:
        torch.testing.assert_close(batch[key], expected[key])
    assert batch["completion",].tolist() == expected["completion",].tolist()


def test_a_batch_opens_and_trains():
    batch = load_batch("batch.safetensors")
    assert_is_the_stored_batch(batch)
    policy = rlkit.Policy.from_pretrained("model", device="cpu", dtype="float32")
    assert rlkit.Learner(rlkit.GRPOLoss(policy)).step(batch)["grad_norm"] > 0


def test_a_buffer_opens_with_its_use_counts():
    buffer = rlkit.ReplayBuffer(10, max_uses=2)
    buffer.load("buffer.safetensors")
    batch = buffer.sample(3)
    assert_is_the_stored_batch(batch[(2 * batch["episode"] + batch["part"]).argsort()])
    assert len(buffer) == 0


def test_a_batch_and_a_buffer_without_turns_join_rows_that_have_them():
    old, buffer = load_batch("batch.safetensors"), rlkit.ReplayBuffer(10, max_uses=2)
    buffer.load("buffer.safetensors")
    new = old.clone().update({"group": old["group"] + 100, "episode": old["episode"] + 100})
    new["tokens", "turn"] = new["tokens", "sampled"].int()
    buffer.extend(new)
    for joined in (cat([old, new]), buffer.sample(10)):
        assert len(joined) == 2 * len(old)
        assert torch.equal(
            joined["tokens", "turn"] == 1, joined["tokens", "sampled"] & (joined["group"] >= 100)[:, None]
        )


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_run_opens_with_its_weights_and_goes_on_as_it_would_have(recipe):
    folder, third = Path(recipe), json.loads(Path("third_step.json").read_text())[recipe]
    weights, logged = final_weights(folder), lines(folder / "metrics.jsonl")
    shutil.rmtree(folder / "final")
    main(["resume", recipe])
    torch.testing.assert_close(final_weights(folder), weights)
    main(["resume", recipe, "--max_steps", "3"])
    *before, last = lines(folder / "metrics.jsonl")
    assert before == logged and last["step"] == 3
    assert not torch.equal(final_weights(folder), weights)
    if recipe == "sft":  # The others sample, and another processor draws other samples.
        assert last["loss"] == pytest.approx(third["loss"], rel=1e-4)
    else:
        assert sorted({x["prompt"] for x in lines(folder / "rollouts.jsonl") if x["step"] == 3}) == third["prompts"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_run_reports_and_its_model_loads(recipe):
    run = read_run(Path(recipe), 10**6)
    assert run["curves"]["loss"]["value"] == pytest.approx([x["loss"] for x in lines(f"{recipe}/metrics.jsonl")], 1e-5)
    assert (run["recipe"], run["step"], run["damaged"]) == (recipe, 2, [])
    assert bool(run["groups"]["training"]) == (recipe != "sft")
    assert bool(run["evaluation"]) == (recipe != "expert-iteration")
    rlkit.Policy.from_pretrained(f"{recipe}/final", device="cpu")
