"""The grpo, ppo and distill commands, on tiny models."""

import json
from pathlib import Path

import pytest
import torch
from tiny import tiny_model, tiny_policy, tiny_tokenizer

import rlkit
from rlkit.cli.main import main
from rlkit.cli.parsing import parse_config
from rlkit.cli.plugins import import_file
from rlkit.cli.recipes import find_commands
from rlkit.models.forward.backbone import Backbone

COMMANDS = find_commands()
CONFIGS = [
    (name, path.stem) for name in ("grpo", "ppo", "distill") for path in sorted(COMMANDS[name].parent.glob("*.yaml"))
]


def parse(name, *flags):
    return parse_config(import_file(COMMANDS[name]), list(flags))


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.fixture
def train(model_folder, tmp_path):
    """Runs a recipe for two steps, and gives the metrics of each."""
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    (tmp_path / "score.py").write_text(
        "def mean(completion_ids):\n    return [ids[0] / 264 for ids in completion_ids]\n"
    )

    def run(name, flags="", reward=True, folder="run", steps=2):
        words = ["--model", model_folder, "--data", tmp_path / "prompts.jsonl", "--output_dir", tmp_path / folder]
        words += ["--reward", f"{tmp_path}/score.py:mean"] * reward + ["--max_steps", steps]
        words += ["--dtype", "float32", "--device", "cpu", "--prompts_per_step", 4, "--max_completion_length", 5]
        main([name, *map(str, words), "--learning_rate", "0.01", *flags.split()])
        return lines(tmp_path / folder / "metrics.jsonl")

    return run


@pytest.fixture
def teacher(tmp_path):
    tiny_model(seed=1, hidden_size=48).save_pretrained(tmp_path / "teacher")
    tiny_tokenizer().save_pretrained(tmp_path / "teacher")
    return tmp_path / "teacher"


@pytest.mark.parametrize(("name", "config"), CONFIGS)
def test_each_config_passes_the_checks_of_its_recipe(name, config):
    assert (parse(name, "--config", config) == parse(name)) == (config == "config")


@pytest.mark.parametrize("name", ["dapo", "dr_grpo", "gspo", "cispo", "sapo"])
def test_a_config_builds_the_preset_of_its_name(name):
    policy = tiny_policy()
    built = rlkit.GRPOLoss(policy, **parse("grpo", "--config", name).loss_settings())
    preset = getattr(rlkit.GRPOLoss, name)(policy, *[20] * (name == "dr_grpo"))
    for part in ("ratio", "trust_region", "aggregation", "correction", "beta"):
        assert getattr(built, part) == getattr(preset, part)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        "dapo",
        "dr_grpo",
        "gspo",
        "cispo",
        "sapo",
        "rloo",
        "reinforce_pp",
        "dppo",
        "maxrl",
        "gdpo",
        "scalerl",
        "score_centering",
    ],
)
def test_each_paper_trains(train, config):
    for step in train("grpo", f"--config {config}"):
        assert step["grad_norm"] > 0
        assert not step["skipped_updates"]


@pytest.mark.parametrize("flags", ["", "--kl_in reward", "--lora_r 4 --gradient_checkpointing true"])
def test_kl_starts_at_zero_and_grows(train, flags):
    first, second = train("grpo", f"--beta 0.1 {flags}")
    assert first["kl"] < 1e-9 < 1e-4 < second["kl"]
    assert ("loss_kl" in second) == ("reward" not in flags)


def test_without_beta_a_step_is_one_pass_and_there_is_no_reference(train, monkeypatch):
    passes, read = [], Backbone.read
    monkeypatch.setattr(Backbone, "read", lambda *args, **options: passes.append(1) or read(*args, **options))
    monkeypatch.setattr(rlkit, "Reference", None)
    assert "kl" not in train("grpo")[-1]
    assert len(passes) == 2


@pytest.mark.parametrize(
    "flags",
    ["--truncation_penalty 1 --overlong_length 2", "--entropy_coef 1", "--baseline batch", "--scale_rewards none"],
)
@pytest.mark.slow
def test_a_flag_changes_the_update(train, flags):
    common = "--stop_token_ids " + " ".join(map(str, range(60)))
    plain, changed = train("grpo", common, steps=1), train("grpo", f"{common} {flags}", folder="other", steps=1)
    assert changed[0]["reward"] == plain[0]["reward"]
    assert changed[0]["grad_norm"] != pytest.approx(plain[0]["grad_norm"], rel=1e-5)


def test_a_batch_in_which_every_episode_is_masked_has_no_gradient(train):
    (step,) = train("grpo", "--mask_truncated_completions true --num_generations 2", steps=1)
    assert (step["completions/clipped_ratio"], step["grad_norm"], step["loss"]) == (1, 0, 0)


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("lora", ["", pytest.param("--lora_r 4", marks=pytest.mark.slow)])
def test_ppo_trains_its_critic(train, teacher, separate, lora):
    flags = f"--critic_learning_rate 0.003 {lora}" + f" --critic_model {teacher}" * separate
    first, _, last = train("ppo", f"{flags} --num_iterations 2", steps=3)
    assert 0 < first["critic/value"] < last["critic/value"]
    assert last["grad_norm"] > 0


@pytest.mark.slow
def test_a_resumed_ppo_run_ends_with_the_weights_of_an_unbroken_one(train, tmp_path):
    train("ppo", "--beta 0.1", steps=4, folder="whole")
    train("ppo", "--beta 0.1", steps=2)
    train("ppo", "--beta 0.1 --resume true", steps=4)
    whole, resumed = (rlkit.Policy.from_pretrained(tmp_path / name / "final") for name in ("whole", "run"))
    assert all(torch.equal(a, b) for a, b in zip(whole.parameters(), resumed.parameters(), strict=True))


@pytest.mark.parametrize("lora", ["", pytest.param("--lora_r 4", marks=pytest.mark.slow)])
def test_distill_needs_no_reward_and_lowers_the_held_out_kl(train, teacher, tmp_path, lora):
    flags = f"--teacher_model {teacher} --eval_data {tmp_path}/prompts.jsonl --eval_num_generations 64 {lora}"
    train("distill", f"{flags} --num_generations 32", reward=False, steps=8)
    before, after = lines(tmp_path / "run" / "eval.jsonl")
    assert 0 < after["loss"] < 0.9 * before["loss"]


def test_a_teacher_with_another_tokenizer_is_refused(train, teacher, capsys):
    text = (teacher / "tokenizer.json").read_text()
    (teacher / "tokenizer.json").write_text(text.replace("<|endoftext|>", "<|other|>"))
    with pytest.raises(SystemExit):
        train("distill", f"--teacher_model {teacher}")
    assert "--teacher_model has another tokenizer" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("grpo --trust_region cispo --epsilon_high 5", "--epsilon_high applies only with --trust_region clip"),
        ("grpo --sapo_temperature_pos 2", "--trust_region sapo"),
        ("grpo --kl_in reward", "--beta above 0"),
        ("grpo --baseline batch --scale_rewards none", "--scale_rewards applies only"),
        ("grpo --engine_correction none --engine_correction_max 2", "--engine_correction truncate or mask"),
        ("grpo --num_generations 1", "at least 2"),
        ("grpo --overlong_length 21", "at most --max_completion_length"),
        ("grpo --delta 1.1", "--delta must be at least 1.28"),
        ("ppo --lam 95", "--lam must be from 0 to 1"),
        ("distill --refills 1", "learns from rewards"),
        ("distill --reward_weights 1", "only with --reward"),
    ],
)
def test_a_flag_that_cannot_apply_is_an_error(words, message):
    with pytest.raises(rlkit.InputError, match=message):
        parse(*words.split())


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--divergence reverse_kl", "--divergence forward_kl --teacher_top_k 8"])
def test_distilling_the_whole_distribution_lowers_the_kl(train, teacher, flags):
    steps = train("distill", f"--teacher_model {teacher} {flags}", reward=False, steps=8)
    assert steps[-1]["kl"] < 0.7 * steps[0]["kl"]


@pytest.mark.parametrize("replay", ["true", "false"])
def test_routing_replay_decides_whether_the_learner_gets_the_experts(replay, train, tmp_path, monkeypatch):
    tiny_policy("qwen3_moe").save_pretrained(tmp_path / "mixture")
    step, seen = rlkit.Learner.step, []
    monkeypatch.setattr(rlkit.Learner, "step", lambda self, batch: seen.append(batch) or step(self, batch))
    train("grpo", f"--model {tmp_path}/mixture --routing_replay {replay}")
    assert {batch.get(("tokens", "experts"), None) is not None for batch in seen} == {replay == "true"}
