"""Every recipe on a tiny vision-language model, whose rows differ in their pictures alone."""

import json

import pytest
import torch
from launch import assert_same_run, final_weights, lines, run_ranks, tiny_flags
from tiny_vision import noise, save_tiny_vision_model
from transformers import AutoProcessor

import rlkit
from rlkit.cli.main import main

pytestmark = pytest.mark.slow

STORED = {"reward": None, "num_generations": None, "max_completion_length": None}
RECIPES = {
    "grpo": {"beta": 0.1},
    "ppo": {"lora_r": 2},
    "distill": {"teacher_model": "teacher", "reward": None},
    "expert-iteration": {"max_uses": 2},
    **dict.fromkeys(("sft", "dpo", "reward-model"), STORED),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    save_tiny_vision_model(folder / "model", "gemma3")
    save_tiny_vision_model(folder / "teacher", "gemma3", seed=1)
    for name, offset in {"data": 0, "other": 10}.items():
        for i in range(4):
            (folder / f"{offset + i}.png").write_bytes(noise(offset + i).data)
        row = {"prompt": "Look.", "completion": "Yes", "chosen": "Yes", "rejected": "No"}
        rows = [row | {"images": [f"{offset + j}.png" for j in own]} for own in ([0], [], [1, 2], [3])]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def flags_of(folder, recipe, output, data="data", **options):
    options = {key: folder / x if x == "teacher" else x for key, x in RECIPES[recipe].items()} | options
    flags = tiny_flags(folder / "model", output.parent, recipe, data=folder / f"{data}.jsonl", **options)
    return [*flags, "--output_dir", str(output), "--lr_scheduler_type", "constant", "--max_pixels", "200"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_learns_from_the_pictures_and_resumes_exactly(recipe, folder, tmp_path):
    main(flags_of(folder, recipe, tmp_path / "whole", max_steps=3))
    main(flags_of(folder, recipe, tmp_path / "resumed", max_steps=2))
    main(["resume", str(tmp_path / "resumed"), "--max_steps", "3"])
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
    main(flags_of(folder, recipe, tmp_path / "other", "other", max_steps=3))
    assert not torch.equal(final_weights(tmp_path / "other"), final_weights(tmp_path / "whole"))


def test_ranks_and_ray_workers_give_the_run_of_one_process(folder, tmp_path):
    pytest.importorskip("ray")
    main(flags_of(folder, "grpo", tmp_path / "one", max_steps=2))
    run_ranks(2, main, flags_of(folder, "grpo", tmp_path / "ranks", max_steps=2), log=tmp_path / "log")
    main(flags_of(folder, "grpo", tmp_path / "ray", max_steps=2, ray_workers=1))
    for name in ("ranks", "ray"):
        for line, wanted in zip(*(lines(tmp_path / run / "metrics.jsonl") for run in (name, "one")), strict=True):
            for key in ("reward", "entropy", "grad_norm"):
                assert line[key] == pytest.approx(wanted[key], rel=1e-3)


def test_eval_reads_pictures(folder, tmp_path):
    (tmp_path / "width.py").write_text("def width(images):\n    return [sum(x.width for x in own) for own in images]\n")
    flags = {"model": folder / "model", "data": folder / "data.jsonl", "reward": f"{tmp_path}/width.py:width"}
    flags |= {"output_dir": tmp_path / "eval", "max_completion_length": 4}
    main(["eval", *(str(word) for name, value in flags.items() for word in (f"--{name}", value))])
    (metrics,) = lines(tmp_path / "eval/eval.jsonl")
    assert metrics["reward"] == 24


@pytest.mark.parametrize("lora", [None, rlkit.LoRA(2)])
def test_an_export_keeps_the_processor_with_its_settings(lora, tmp_path):
    source = save_tiny_vision_model(tmp_path / "model")
    policy = rlkit.Policy.from_pretrained(source, lora=lora, processor_kwargs={"do_image_splitting": False})
    policy.save_pretrained(tmp_path / "export")
    assert AutoProcessor.from_pretrained(source).image_processor.do_image_splitting
    exported = AutoProcessor.from_pretrained(tmp_path / "export")
    assert not exported.image_processor.do_image_splitting and exported.chat_template == policy.tokenizer.chat_template
    again = rlkit.Policy.from_pretrained(tmp_path / "export")
    assert again.processor.expansion(noise(0)).ids == policy.processor.expansion(noise(0)).ids


def test_a_trained_tower_resumes_exactly_and_reaches_an_engine_on_another_thread(folder, tmp_path):
    options = {"train_vision": True, "learning_rate": 1e-2}
    main(flags_of(folder, "grpo", tmp_path / "whole", max_steps=3, **options))
    main(flags_of(folder, "grpo", tmp_path / "resumed", max_steps=2, **options))
    main(["resume", str(tmp_path / "resumed"), "--max_steps", "3"])
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
    main(flags_of(folder, "grpo", tmp_path / "async", max_steps=3, max_staleness=1, **options))
    start = rlkit.Policy.from_pretrained(folder / "model", dtype="float32").model.model.vision_tower
    for name in ("whole", "async"):
        tower = rlkit.Policy.from_pretrained(tmp_path / name / "final", dtype="float32").model.model.vision_tower
        assert not torch.equal(next(tower.parameters()), next(start.parameters()))
    assert max(line["sampling/sampling_logp_difference/max"] for line in lines(tmp_path / "whole/metrics.jsonl")) < 1e-4
