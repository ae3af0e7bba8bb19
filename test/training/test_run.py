import itertools
import math
import os
import shutil
import signal
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import transformers
from launch import finish, interrupt_twice, lines, start, steps_logged, tiny_flags, wait_for
from loops import Batches, assert_ends_as_if_unbroken, saved, train
from tiny import plain_scores, ragged_batch, tiny_policy

from rlkit import GRPOLoss, InputError, Learner, LoRA, Policy, Run, RunError
from rlkit.cli.main import main
from rlkit.training.health import Health


def test_a_dead_engine_saves_the_last_whole_step(tmp_path):
    with pytest.raises(RunError, match="engine died"):
        train(tmp_path / "run", collector=Batches(fails_at=3))
    assert saved(tmp_path / "run") == ["step-2"]
    assert_ends_as_if_unbroken(tmp_path / "run")


def test_a_signal_in_an_update_waits_for_its_end(tmp_path):
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        train(tmp_path / "run", in_step=lambda run: run.step == 1 and signal.raise_signal(signal.SIGTERM))
    assert signal.getsignal(signal.SIGTERM) == handler
    assert saved(tmp_path / "run") == ["step-2"]
    assert_ends_as_if_unbroken(tmp_path / "run")


def test_an_error_in_an_update_saves_nothing_of_it(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "run", save_steps=2, in_step=lambda run: 1 / (run.step - 3))
    assert saved(tmp_path / "run") == ["step-2"]
    assert_ends_as_if_unbroken(tmp_path / "run")


def test_an_interrupted_evaluation_is_made_on_resuming(tmp_path):
    calls = itertools.count()

    def evaluate():
        if next(calls) == 1:
            signal.raise_signal(signal.SIGINT)
        return {"loss": 1.0}, None

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "run", evaluate=evaluate, eval_steps=2)
    assert_ends_as_if_unbroken(tmp_path / "run", evaluate=evaluate, eval_steps=2)
    assert [line["step"] for line in lines(tmp_path / "run/eval.jsonl")] == [0, 2, 4]


@pytest.mark.slow
def test_a_second_ctrl_c_quits_at_once(tmp_path):
    assert finish(start(interrupt_twice, log=tmp_path / "log"), 20) == -signal.SIGINT


@pytest.mark.parametrize(("name", "sign"), [("reward", 1), ("loss", -1)])
def test_the_last_few_checkpoints_and_the_best_are_kept(name, sign, tmp_path):
    scores = iter([9, 1, 5, 2, math.nan, 4, 3])
    options = {"evaluate": lambda: ({name: sign * next(scores)}, None), "eval_steps": 1, "save_steps": 1}
    train(tmp_path / "run", 4, **options)
    train(tmp_path / "run", 6, resume=True, **options)
    assert saved(tmp_path / "run") == ["step-2", "step-5", "step-6"]
    best = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/best")
    assert all(map(torch.equal, best.parameters(), train(tmp_path / "two", 2, save_steps=0).parameters()))
    assert not (tmp_path / "two/checkpoints").exists()


@pytest.mark.parametrize(("lora", "merge"), [(None, False), (LoRA(2), False), (LoRA(2), True)])
def test_the_export_is_the_trained_model(lora, merge, model_folder, tmp_path):
    policy = Policy.from_pretrained(model_folder, device="cpu", dtype="float32", lora=lora)
    batch = ragged_batch(9)
    before, after = policy.log_probs(batch), train(tmp_path, 2, policy=policy, merge_lora=merge).log_probs(batch)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    assert (after - before).abs().max() > 0.01
    torch.testing.assert_close(plain_scores(exported, batch)[0], after, atol=1e-4, rtol=0)
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "final").chat_template == policy.tokenizer.chat_template
    )
    assert (tmp_path / "final/adapter_config.json").exists() == bool(lora and not merge)


def test_a_failed_export_leaves_the_earlier_one_whole(tmp_path):
    train(tmp_path, 1)
    before = {path: path.read_bytes() for path in (tmp_path / "final").iterdir()}

    def fail(_):
        raise OSError(28, "No space left on device")

    policy = tiny_policy()
    policy.tokenizer.save_pretrained = fail  # The weights have been written by then.
    with pytest.raises(RunError, match=r"No space left.*rlkit resume"):
        train(tmp_path, 2, policy=policy, resume=True)
    assert {path: path.read_bytes() for path in (tmp_path / "final").iterdir()} == before


def test_a_run_that_failed_before_its_first_step_leaves_its_folder_free(tmp_path):
    with pytest.raises(RunError):
        train(tmp_path, collector=Batches(fails_at=1), evaluate=lambda: ({"loss": 1.0}, None))
    train(tmp_path, 1, evaluate=lambda: ({"loss": 2.0}, None))
    assert lines(tmp_path / "eval.jsonl") == [{"step": 0, "loss": 2.0}, {"step": 1, "loss": 2.0}]
    with pytest.raises(InputError, match=f"rlkit resume {tmp_path}"):
        Run(tmp_path)


def test_a_live_run_a_file_and_a_users_own_files_are_refused(tmp_path):
    with Run(tmp_path / "live"), pytest.raises(InputError, match="Another process"):
        Run(tmp_path / "live", resume=True)
    (tmp_path / "config.yaml").write_text("mine")
    for path, cause in [(".", "would write over"), ("config.yaml", "not a folder"), ("config.yaml/x", "not a folder")]:
        with pytest.raises(InputError, match=cause):
            Run(tmp_path / path)
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("rlkit.training.checkpoints._FORMAT", ("checkpoint", 99))
        train(tmp_path, 1)
    with pytest.raises(InputError, match=r"checkpoint format 99.*Upgrade"):
        Run(tmp_path, resume=True)
    (tmp_path / "run.json").write_text('{"version": 99, "recipe": "run"}')
    with pytest.raises(InputError, match=r"run format 99.*Upgrade"):
        Run(tmp_path, resume=True)


def test_too_little_disk_is_found_before_the_first_step(tmp_path, monkeypatch, caplog):
    train(tmp_path / "sized", 1)
    size = sum(path.stat().st_size for path in tmp_path.glob("sized/**/*.safetensors"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0.8 * size))
    with pytest.raises(InputError, match="--save_steps 0"):
        train(tmp_path / "run", collector=Batches(fails_at=1))
    train(tmp_path / "run", 1, save_steps=0)
    assert "GB free" not in caplog.text
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1.1 * size))
    train(tmp_path / "tight", 1)
    assert "GB free" in caplog.text


@pytest.mark.parametrize("lengths", [{"max_completion_length": 2048}, {"max_prompt_length": 2043}])
def test_lengths_beyond_the_context_are_refused(lengths, model_folder, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(tiny_flags(model_folder, tmp_path, output_dir=tmp_path / "run", **lengths))
    assert "context of 2048 tokens" in capsys.readouterr().err


def test_trackers_get_the_steps_and_the_evaluations(tmp_path):
    tracker = mock.Mock()
    train(tmp_path, 1, evaluate=lambda: ({"loss": 2.0}, None), report_to=[tracker])
    got = [(call.kwargs["step"], call.args[0]) for call in tracker.log_metrics.call_args_list]
    assert [step for step, _ in got] == [0, 1, 1]
    assert got[2][1] == {"eval/loss": 2.0}
    assert got[1][1]["grad_norm"] == lines(tmp_path / "metrics.jsonl")[0]["grad_norm"]


HEALTHY = {
    "reward": 0.5,
    "frac_reward_zero_std": 0.9,
    "frac_reward_missing": 0.5,
    "completions/clipped_ratio": 0.4,
    "entropy": 1.0,
    "sampling/sampling_logp_difference/mean": 0.03,
}


@pytest.mark.parametrize(
    ("symptom", "words"),
    [
        ({"frac_reward_zero_std": 1.0}, "no group has had two different rewards"),
        ({"frac_reward_zero_std": 1.0, "frac_reward_missing": 1.0}, "no episode has had a reward"),
        ({"rewards/tags/mean": 0.0, "rewards/tags/std": 0.0}, '"tags" has given only 0'),
        ({"rewards/tags/mean": math.nan}, '"tags" has given only None'),
        (
            {"rewards/judge/mean": 0.5, "rewards/judge/missing": 7 / 8},
            '"judge" has given no score to most completions (88%',
        ),
        ({"completions/clipped_ratio": 0.7}, "--max_completion_length"),
        ({"entropy": 0.01}, "entropy has collapsed"),
        ({"sampling/sampling_logp_difference/mean": 0.3}, "have been apart"),
    ],
)
def test_a_lasting_symptom_is_named_once(symptom, words, caplog):
    health = Health()
    for metrics in [HEALTHY] * 20 + ([HEALTHY | symptom] * 9 + [HEALTHY]) * 2:
        health.check(metrics)
    assert not caplog.messages
    for _ in range(30):
        health.check(HEALTHY | symptom)
    assert len(caplog.messages) == 1
    assert words in caplog.text


@pytest.mark.parametrize(("recipe", "size", "warns"), [("grpo", 2, True), ("ppo", 1, False)])
def test_a_run_says_when_its_groups_have_no_spread(recipe, size, warns, model_folder, tmp_path, caplog):
    settings = {"num_generations": size, "max_steps": 10, "prompts_per_step": 1, "max_completion_length": 1}
    main(tiny_flags(model_folder, tmp_path, recipe, reward="constant", output_dir=tmp_path / "run", **settings))
    assert ("no group has had two different rewards" in caplog.text) == warns


@pytest.mark.slow
def test_memory_is_flat(model_folder, tmp_path):
    """RLKIT_TEST_STEPS sets the length. oneDNN keeps a kernel for each of its last 1,024 shapes; here, for few."""
    steps, folder = int(os.environ.get("RLKIT_TEST_STEPS", "300")), tmp_path / "run"
    flags = tiny_flags(model_folder, tmp_path, output_dir=folder, max_steps=2 * steps, max_completion_length=3)
    small_caches = dict.fromkeys(["LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"], 8)
    process, sizes = start(main, flags, log=tmp_path / "log", env=small_caches), []
    try:
        for step in (110, steps):
            wait_for(lambda: steps_logged(folder) >= step, seconds=steps, pause=0.1)  # noqa: B023
            sizes.append(psutil.Process(process.pid).memory_info().rss / 2**20)
    finally:
        process.kill()
    print("MiB after 110 steps, and at the end:", sizes)
    assert sizes[1] - sizes[0] < 5


def train_by_hand(folder, max_steps, named, **options):
    policy = tiny_policy()
    parts = {"policy": policy, "optimizer": torch.optim.AdamW(policy.parameters(), 1e-2)}
    parts["learner"] = Learner(GRPOLoss(tiny_policy()))
    with Run(folder, max_steps, resume=True, **options) as run:
        for batch in run.steps(policy, Batches(), **{name: parts[name] for name in named}):
            policy(batch).log_prob.sum().backward()
            parts["optimizer"].step()
            policy.zero_grad()
    return policy


@pytest.mark.parametrize("named", [[], ["optimizer"], ["learner"]], ids=["nothing", "optimizer", "another learner"])
def test_checkpoints_without_the_weights_are_refused_before_the_first_step(named, tmp_path):
    with pytest.raises(InputError, match="learner=learner"):
        train_by_hand(tmp_path, 1, named)
    assert not (tmp_path / "metrics.jsonl").exists()
    train_by_hand(tmp_path, 1, named, save_steps=0)
    assert (tmp_path / "final").exists()


def test_a_loop_without_a_learner_resumes_from_its_policy_and_optimiser(tmp_path):
    named = ["policy", "optimizer"]
    train_by_hand(tmp_path / "run", 1, named)
    resumed, unbroken = train_by_hand(tmp_path / "run", 2, named), train_by_hand(tmp_path / "unbroken", 2, named)
    assert all(map(torch.equal, resumed.parameters(), unbroken.parameters()))


def test_only_a_run_that_trains_evaluates_before_training(tmp_path, capsys):
    with Run(tmp_path / "eval") as run:
        run.evaluate(lambda: ({"loss": 2.0}, None))
    assert capsys.readouterr().out == "Held out: loss 2\n"
    train(tmp_path / "run", 1, evaluate=lambda: ({"loss": 2.0}, None), report_to="none")
    assert "Held out, before training: loss 2" in capsys.readouterr().out


@pytest.mark.parametrize(("by_turn", "flag"), [(0.1, "--max_completion_length"), (0.9, "--max_turn_length")])
def test_the_warning_of_cut_episodes_names_the_limit_that_cut_them(by_turn, flag, caplog):
    health = Health()
    for _ in range(10):
        health.check({"completions/clipped_ratio": 1.0, "completions/turn_clipped_ratio": by_turn})
    assert f"Raise {flag}" in caplog.text
