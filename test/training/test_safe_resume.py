"""Resuming destroys nothing, and goes on only with what the run began with."""

import json
import shutil
import stat
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from launch import lines, tiny_flags
from loops import train
from tiny import tiny_model, tiny_policy, tiny_tokenizer

from rlkit import InputError, LoRA, Policy
from rlkit.cli.main import main
from rlkit.report import write_report


def failing_saves():
    return mock.patch("rlkit.training.checkpoints.save_state", side_effect=OSError("No space left on device"))


def crash_after(steps):
    return lambda run: 1 / (run.step - steps)


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def test_the_logs_of_a_run_whose_only_checkpoint_failed_are_kept(tmp_path):
    with failing_saves(), pytest.raises(ZeroDivisionError):
        train(tmp_path, save_steps=2, in_step=crash_after(3), evaluate=lambda: ({"loss": 1.0}, None))
    logs = {path.name: path.read_bytes() for path in tmp_path.glob("*.jsonl")}
    train(tmp_path, 1, resume=True)
    assert len(logs) == 3 and {path.name: path.read_bytes() for path in tmp_path.glob("dropped/1/*")} == logs
    assert [line["step"] for line in lines(tmp_path / "metrics.jsonl")] == [1]


@pytest.mark.parametrize("manifest", [True, False], ids=["new", "0.1.0"])
@pytest.mark.parametrize("checkpoint", [True, False])
def test_a_best_model_that_is_later_than_the_checkpoint_is_replaced_only_by_a_better(checkpoint, manifest, tmp_path):
    scores = iter([0, 1, 9, *([] if checkpoint else [0]), *([] if checkpoint else [1]), 2, 3, 10])
    options = {"evaluate": lambda: ({"reward": next(scores)}, None), "eval_steps": 1, "resume": True}
    if checkpoint:
        train(tmp_path, 1, **options)
    with failing_saves(), pytest.raises(ZeroDivisionError):
        train(tmp_path, in_step=crash_after(2), **options)
    if not manifest:
        (tmp_path / "best/.rlkit.json").unlink()
    best = files(tmp_path / "best")
    for max_steps in (2, 3):
        train(tmp_path, max_steps, policy=None, in_step=lambda run: torch.manual_seed(0), **options)
        assert (
            files(tmp_path / "best") == best and json.loads((tmp_path / "best/.rlkit.json").read_text())["score"] == 9
        )
    train(tmp_path, 4, **options)
    assert files(tmp_path / "best") == files(tmp_path / "final") != best


def test_a_model_that_the_user_merged_into_final_is_kept(model_folder, tmp_path):
    def adapted():
        return Policy.from_pretrained(model_folder, device="cpu", dtype="float32", lora=LoRA(r=2))

    train(tmp_path, 1, policy=adapted()).save_pretrained(final := tmp_path / "final", merge=True)
    merged = (final / "model.safetensors").read_bytes()
    train(tmp_path, 2, policy=adapted(), resume=True)
    assert (final / "model.safetensors.old").read_bytes() == merged
    assert [path.name for path in final.glob("*.safetensors")] == ["adapter_model.safetensors"]


@pytest.mark.parametrize("crashed", [False, True], ids=["", "between the renames"])
def test_the_users_own_files_in_final_are_kept(crashed, model_folder, tmp_path):
    def policy():
        return Policy.from_pretrained(model_folder, device="cpu", dtype="float32", lora=LoRA(2))

    train(tmp_path, 1, policy=policy())
    final = tmp_path / "final"
    (final / "gguf").mkdir()
    own = ["README.md", "notes.txt", "gguf/model.gguf", "model-q4.safetensors", "chat_template.jinja"]
    for name in own:
        (final / name).write_text(f"My {name}")
    (final / "link").symlink_to("nowhere")
    if crashed:
        final.rename(tmp_path / ".final.old")
    for max_steps in (2, 3):
        train(tmp_path, max_steps, policy=policy(), resume=True, merge_lora=True)
    assert [(final / name.replace(".jinja", ".jinja.old")).read_text() for name in own] == [f"My {x}" for x in own]
    assert (final / "link").is_symlink() and not [*final.glob("adapter_*")]
    assert transformers.AutoTokenizer.from_pretrained(final).chat_template == tiny_tokenizer().chat_template


@pytest.fixture
def begun(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_folder, "model")
    Path("test.jsonl").write_text('{"prompt": "a"}\n')

    def begin(**flags):
        main(tiny_flags("model", tmp_path, max_steps=1, output_dir="run", eval_data="test.jsonl", **flags))
        return files(Path("run"))

    return begin


def resume(*flags):
    main(["grpo", "--config", "run/config.yaml", "--output_dir", "run", "--resume", "--max_steps", "2", *flags])


@pytest.mark.parametrize(("flag", "lora_r"), [("model", 2), ("model", None), ("eval_data", None)])
def test_a_changed_input_is_refused_and_a_moved_one_is_not(flag, lora_r, begun, capsys):
    before = begun(lora_r=lora_r)
    shutil.copytree("model", "moved")
    shutil.copy("test.jsonl", "moved.jsonl")
    if flag == "model":
        tiny_model(seed=1).save_pretrained("model")
    else:
        Path("test.jsonl").write_text('{"prompt": "b"}\n')
    with pytest.raises(SystemExit):
        resume()
    assert f"--{flag} is not what this run began with" in capsys.readouterr().err
    assert files(Path("run")) == before
    resume("--model", "moved", "--eval_data", "moved.jsonl", "--dtype", "bfloat16")


def test_a_run_that_saved_no_digests_refuses_another_name(begun, capsys):
    begun()
    Path("run/run.json").write_text('{"version": 1, "recipe": "grpo"}')
    shutil.copytree("model", "other")
    with pytest.raises(SystemExit):
        resume("--model", "other")
    assert "--model is not what this run began with" in capsys.readouterr().err


def test_in_python_a_changed_frozen_model_is_refused_and_a_trained_one_goes_on(tmp_path):
    def adapted(seed):
        return Policy(LoRA(2).add_to(tiny_model(seed=seed)), tiny_tokenizer())

    train(tmp_path / "lora", 1, policy=adapted(0))
    with pytest.raises(InputError, match="--model is not"):
        train(tmp_path / "lora", 2, policy=adapted(1), resume=True)
    train(tmp_path / "full", 2, policy=train(tmp_path / "full", 1, policy=tiny_policy()), resume=True)


def test_resuming_says_once_that_a_rewards_file_has_changed(begun, caplog):
    begun()
    with open("rewards.py", "a") as file:
        file.write("# A change.\n")
    resume()
    resume()
    assert caplog.text.count("rewards.py has changed") == 1


ENV = """
import rlkit

class Remote:
    def __init__(self, api_key, url):
        assert api_key.startswith("k3y-SECRET") and url == "https://me:pa55-SECRET@example.com"
        self.url = url

    def reset(self, task):
        return f"No answer from {self.url}"

    def step(self, message):
        return rlkit.Step(reward=len(message["content"]), done=True)
"""


def test_secrets_stay_out_of_the_report_and_the_run_still_resumes(begun, caplog):
    pytest.importorskip("plotly")
    Path("env.py").write_text(ENV)
    begun(env="env.py:Remote", env_options="{api_key: k3y-SECRET, url: 'https://me:pa55-SECRET@example.com'}")
    resume("--env_options.api_key", "k3y-SECRET-2")
    page = write_report("run").read_text()
    assert "-SECRET" not in page and page.count("https://me:***@example.com") > 1
    assert "--env_options was" in caplog.text and "SECRET" not in caplog.text
    assert stat.S_IMODE(Path("run/config.yaml").stat().st_mode) == 0o600
