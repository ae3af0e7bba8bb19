import os
import random
import shutil
import signal
import time

import pytest
from launch import (
    assert_same_run,
    finish,
    lines,
    start,
    start_command,
    steps_logged,
    tiny_flags,
    wait_for,
    with_small_files,
)

from rlkit.cli.main import main

KILLS = int(os.environ.get("RLKIT_TEST_KILLS", "4"))
slow = pytest.mark.slow


def refusal(argv, capsys):
    with pytest.raises(SystemExit) as stopped:
        main([str(word) for word in argv])
    assert stopped.value.code == 2
    return capsys.readouterr().err


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"beta": 0.1, "lr_scheduler_type": "cosine", "warmup_steps": 2, "mini_batches": 2},
        {"recipe": "ppo"},
        {"lora_r": 2, "beta": 0.1},
        {"recipe": "expert-iteration", "max_uses": 3, "min_reward": "null"},
    ],
    ids=["grpo", "ppo", "lora", "expert-iteration"],
)
def test_a_run_killed_at_random_moments_ends_with_the_same_bits(options, model_folder, tmp_path):
    """Every other kill falls inside a save. RLKIT_TEST_KILLS sets how many there are."""
    settings = {"max_steps": 4 * KILLS + 4, "save_steps": 2, "eval_steps": 3, "eval_data": tmp_path / "data.jsonl"}
    flags = tiny_flags(model_folder, tmp_path, reward="noisy", **settings | options)
    folder, log, rng = tmp_path / "run", tmp_path / "log", random.Random(0)
    assert finish(start_command([*flags, "--output_dir", tmp_path / "unbroken"], log)) == 0, log.read_text()
    step_time = lines(tmp_path / "unbroken/metrics.jsonl")[-1]["step_time"]
    torn = 0
    for kill in range(KILLS):
        before = set(folder.glob("checkpoints/.step-*.partial")), steps_logged(folder)
        process = start_command(["resume", folder] if kill else [*flags, "--output_dir", folder], log)
        wait_for(lambda: steps_logged(folder) > before[1], pause=0.001)  # noqa: B023
        if kill % 2:
            wait_for(lambda: set(folder.glob("checkpoints/.step-*.partial")) - before[0], pause=0)  # noqa: B023
        time.sleep(rng.uniform(0, 0.002 if kill % 2 else 2 * step_time))
        process.kill()
        assert finish(process) == -signal.SIGKILL
        torn += bool(set(folder.glob("checkpoints/.step-*.partial")) - before[0])
    assert finish(start_command(["resume", folder], log)) == 0, log.read_text()
    print(f"{torn} of {KILLS} kills left a part of a checkpoint")
    assert_same_run(folder, tmp_path / "unbroken")
    assert sorted(os.listdir(folder / "checkpoints")) == sorted(os.listdir(tmp_path / "unbroken/checkpoints"))


@slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_drops_the_collection_in_hand_and_saves_the_step_before(number, model_folder, tmp_path, capsys):
    flags, folder, log = tiny_flags(model_folder, tmp_path, reward="gated"), tmp_path / "run", tmp_path / "log"
    assert finish(start_command([*flags, "--output_dir", tmp_path / "unbroken"], log)) == 0
    (tmp_path / "3.hang").touch()
    process = start_command([*flags, "--output_dir", folder], log)
    wait_for((tmp_path / "3.reached").exists)
    assert "Another process is running" in refusal(["resume", folder], capsys)
    os.kill(process.pid, number)
    assert finish(process, 20) == 128 + number
    assert f"Step 2 is saved. To go on: rlkit resume {folder}" in log.read_text()
    assert "Traceback" not in log.read_text()
    (tmp_path / "3.hang").unlink()
    assert finish(start_command(["resume", folder], log)) == 0
    assert_same_run(folder, tmp_path / "unbroken")


TWO_TURNS = """
import time, rlkit

class TwoTurns:
    def reset(self, task):
        self.task, self.turns = task, 0
        return task.prompt

    def step(self, message):
        self.turns += 1
        time.sleep(0.1 * (self.task.id % 5 == 0))
        return rlkit.Step(messages=[{"role": "user", "content": "Again."}], done=self.turns == 2)
"""


@slow
@pytest.mark.parametrize("options", [{}, {"max_staleness": 2}, {"max_staleness": 2, "ray_workers": 1}], ids=str)
def test_multi_turn_async_and_ray_runs_resume_with_no_prompt_lost(options, model_folder, tmp_path):
    if "ray_workers" in options:
        pytest.importorskip("ray")
    (tmp_path / "env.py").write_text(TWO_TURNS)
    settings = {"env": f"{tmp_path}/env.py:TwoTurns", "max_turn_length": 3, "prompts_per_step": 2, "save_steps": 2}
    folder, log = tmp_path / "run", tmp_path / "log"
    process = start_command(
        tiny_flags(model_folder, tmp_path, output_dir=folder, max_steps=12, **settings | options), log
    )
    wait_for(lambda: steps_logged(folder) >= 3, 120)
    # Ray's own processes would outlive SIGKILL.
    os.kill(process.pid, signal.SIGTERM if "ray_workers" in options else signal.SIGKILL)
    assert finish(process) != 0
    assert finish(start_command(["resume", folder], log)) == 0, log.read_text()
    assert [line["step"] for line in lines(folder / "metrics.jsonl")] == list(range(1, 13))
    trained = [group for _, group in {(line["step"], line["group"]) for line in lines(folder / "rollouts.jsonl")}]
    assert len(trained) == len(set(trained)) == 24
    assert set(trained) >= set(range(24 - 2 * options.get("max_staleness", 0) * 2))


@pytest.fixture(scope="module")
def finished(model_folder, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("finished")
    main(tiny_flags(model_folder, scratch, reward="noisy", save_steps=2, output_dir=scratch / "run"))
    return scratch / "run"


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "moved run")


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["state.safetensors", "checksums.json"])
@pytest.mark.parametrize("damage", [flip_a_bit, os.unlink, lambda path: os.truncate(path, 10)])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(name, damage, folder, finished, capsys, caplog):
    damage(folder / "checkpoints/step-4" / name)
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "rew')
    main(["resume", str(folder)])
    assert f"{folder}/checkpoints/step-4 is damaged" in caplog.text
    assert f"Going on from {folder}/checkpoints/step-2" in capsys.readouterr().out
    assert_same_run(folder, finished)
    main(["resume", str(folder)])
    assert "Going on from " + str(folder / "checkpoints/step-4") in capsys.readouterr().out


@slow
def test_a_failed_save_leaves_the_checkpoint_before_it_usable(folder, tmp_path):
    assert finish(start(with_small_files, ["resume", str(folder), "--max_steps", "6"], log=tmp_path / "log")) == 0
    said = (tmp_path / "log").read_text()
    assert "The checkpoint of step 6 could not be saved" in said
    assert f"{folder}/checkpoints/step-4 is intact" in said
    assert sorted(os.listdir(folder / "checkpoints")) == ["step-2", "step-4"]
    expected = shutil.copytree(folder, tmp_path / "expected")
    # Started like the run above: bits are equal only with the same number of threads.
    assert finish(start_command(["resume", folder], log=tmp_path / "again")) == 0
    assert f"Going on from {folder}/checkpoints/step-4" in (tmp_path / "again").read_text()
    assert_same_run(folder, expected)


def test_max_steps_can_be_raised_and_stays_raised(folder, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main(["resume", folder.name, "--max_steps", "5"])
    main(["resume", folder.name])
    main(tiny_flags(model_folder, tmp_path, reward="noisy", max_steps=5, output_dir="unbroken"))
    assert_same_run(folder, tmp_path / "unbroken")


def test_a_refused_resume_changes_nothing(folder, finished, capsys):
    assert "already at step 4" in refusal(["resume", folder, "--max_steps", "3"], capsys)
    other = ["grpo", "--config", folder / "config.yaml", "--output_dir", folder, "--resume", "true"]
    assert "another model" in refusal([*other, "--lora_r", "2"], capsys)
    assert "The checkpoint holds" in refusal([*other, "--beta", "0.1"], capsys)
    assert "holds a run of grpo" in refusal(["ppo", *other[3:]], capsys)
    for path in folder.glob("checkpoints/*/state.safetensors"):
        flip_a_bit(path)
    assert "Every checkpoint" in refusal(["resume", folder], capsys)
    shutil.rmtree(folder / "checkpoints")
    assert "has no checkpoint" in refusal(["resume", folder], capsys)
    assert "holds no run" in refusal(["resume", folder / "final"], capsys)
    assert_same_run(folder, finished)
    assert (folder / "config.yaml").read_text() == (finished / "config.yaml").read_text()
