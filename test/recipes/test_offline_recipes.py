import json

import pytest
import torch
from safetensors.torch import load_file

import rlkit
from rlkit.cli.main import main


def write(path, numbers):
    rows = ({"prompt": f"Case {i}?", "completion": "Yes", "chosen": "Yes", "rejected": f"No {i}"} for i in numbers)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def train(tmp_path, model_folder, device):
    """Runs a recipe on a tiny model, and returns its held-out metrics."""
    data = ["--data", write(tmp_path / "train.jsonl", range(30))]
    data += ["--eval_data", write(tmp_path / "test.jsonl", range(30, 46))]

    def run(recipe, *flags, folder="run"):
        common = ["--model", model_folder, "--device", device, "--dtype", "float32", "--output_dir", tmp_path / folder]
        common += ["--max_steps", 10, "--prompts_per_step", 4, "--learning_rate", 0.01]
        main([recipe, *map(str, [*common, *data, *flags])])
        return [json.loads(line) for line in (tmp_path / folder / "eval.jsonl").read_text().splitlines()]

    return run


@pytest.mark.parametrize(
    ("recipe", "accuracy"), [("sft", None), ("dpo", "rewards/accuracies"), ("reward-model", "accuracy")]
)
def test_the_held_out_loss_falls_and_a_resumed_run_ends_alike(train, tmp_path, recipe, accuracy):
    before, after = train(recipe)
    assert after["loss"] < 0.5 * before["loss"]
    assert accuracy is None or after[accuracy] == 1
    train(recipe, "--max_steps", 4, folder="broken")
    train(recipe, "--resume", "true", folder="broken")
    whole, resumed = (load_file(tmp_path / name / "final" / "model.safetensors") for name in ("run", "broken"))
    torch.testing.assert_close(resumed, whole, atol=1e-4, rtol=0)


@pytest.mark.parametrize("recipe", ["sft", "dpo"])
def test_an_adapter_learns(train, tmp_path, recipe):
    before, after = train(recipe, "--lora_r", 4)
    assert after["loss"] < 0.95 * before["loss"]
    assert (tmp_path / "run" / "final" / "adapter_config.json").exists()


@pytest.mark.parametrize("flags", [[], ["--lora_r", 4]])
def test_the_exported_reward_model_gives_the_learners_scores(train, tmp_path, flags):
    after = train("reward-model", *flags)[-1]
    reward = rlkit.rewards.RewardModel.from_pretrained(tmp_path / "run" / "final", device="cpu")
    prompts = [f"Case {i}?" for i in range(30, 46)]
    chosen = torch.tensor(reward(prompts, ["Yes"] * 16))
    rejected = torch.tensor(reward(prompts, [f"No {i}" for i in range(30, 46)]))
    assert float((chosen - rejected).mean()) == pytest.approx(after["margin"], abs=1e-3)
    assert float((chosen + rejected).mean()) / 2 == pytest.approx(after["mean_reward"], abs=1e-3)

    user = [{"role": "user", "content": "Q"}]
    pair = rlkit.Conversations([{"prompt": user, "chosen": "A", "rejected": "B"}], pairs=True)
    model = rlkit.ScalarModel(reward.model, reward.tokenizer)
    scores = model(rlkit.ConversationCollector(pair, model.tokenizer, whole_texts=True).once())
    assert scores.tolist() == pytest.approx(reward([user] * 2, ["A", "B"]), abs=1e-4)


def test_expert_iteration_learns_what_is_rewarded(train, tmp_path):
    (tmp_path / "own.py").write_text(
        "def digit(completions, **_):\n    return [float(text[:1] in set('0123456789')) for text in completions]\n"
    )
    flags = ["--reward", f"{tmp_path}/own.py:digit", "--max_completion_length", 1, "--num_generations", 16]
    before, after = train("expert-iteration", *flags, "--max_steps", 20, "--max_uses", 2)
    assert after["reward"] > before["reward"] + 0.5


def test_expert_iteration_leaves_the_model_alone_while_nothing_succeeds(train, tmp_path, model_folder):
    (tmp_path / "own.py").write_text("def zero(completions, **_):\n    return [0.0] * len(completions)\n")
    train("expert-iteration", "--reward", f"{tmp_path}/own.py:zero", "--max_completion_length", 1, "--max_steps", 2)
    weights = (load_file(folder / "model.safetensors") for folder in (model_folder, tmp_path / "run" / "final"))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.parametrize("words", ["sft", "sft --config calculator", "dpo", "reward-model"])
def test_the_generated_data_needs_no_flags(tmp_path, model_folder, words):
    flags = ["--model", model_folder, "--output_dir", tmp_path, "--max_steps", 1, "--eval_prompts", 3]
    main([*words.split(), *map(str, flags)])
    assert json.loads((tmp_path / "eval.jsonl").read_text().splitlines()[-1])["prompts"] == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sft --eval_data x.jsonl", "--eval_data applies only with --data"),
        ("sft --data x.jsonl --config calculator", "--demonstrations applies only"),
        ("dpo --data x.jsonl --eval_steps 2", "--eval_steps applies only with --eval_data"),
        ("dpo --beta 0", "--beta must be"),
        ("reward-model --system_prompt x", "--system_prompt"),
    ],
)
def test_a_flag_that_cannot_apply_is_an_error(capsys, words, message):
    with pytest.raises(SystemExit):
        main(words.split())
    assert message in capsys.readouterr().err
