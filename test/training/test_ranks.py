import os
import signal
import subprocess
import sys

import pytest
import rank_checks
import sharded_loading
import torch
from hypothesis import given
from hypothesis import strategies as st
from launch import (
    assert_same_run,
    final_weights,
    finish,
    lines,
    run_ranks,
    start_ranks,
    tiny_flags,
    untimed,
    wait_for,
)
from sglang_stand_in import StandIn
from tiny import relative_error, tiny_model, tiny_tokenizer

from rlkit.cli.main import main
from rlkit.distributed.dealing import balance, common_sections

slow = pytest.mark.slow
STORED = dict.fromkeys(["data", "reward", "num_generations", "max_completion_length"]) | {"eval_prompts": 4}


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 500)), min_size=1, max_size=40), st.integers(1, 5))
def test_groups_stay_whole_and_ranks_differ_by_at_most_one_group(rows, count):
    groups, tokens = torch.tensor(rows).T
    owners = balance(groups, tokens, count)
    assert all(len(owners[groups == group].unique()) == 1 for group in groups)
    loads = [int(tokens[owners == rank].sum()) for rank in range(count)]
    assert sum(loads) == tokens.sum()
    assert max(loads) - min(loads) <= max(tokens[groups == group].sum() for group in groups)


@given(st.lists(st.lists(st.integers(1, 9), max_size=5), min_size=1, max_size=4))
def test_ranks_share_trunks_until_one_has_none_left_and_no_pass_is_taken_twice(sizes):
    for chosen, count in common_sections(sizes):
        assert count > 1
        for own, trunk in zip(sizes, chosen, strict=True):
            own[trunk] -= count
            assert own[trunk] >= 0
    assert any(max(own, default=0) < 2 for own in sizes)


@slow
@pytest.mark.parametrize("check", [rank_checks.trunks, rank_checks.token_budget])
def test_trunks_and_the_token_budget_on_two_ranks(check, tmp_path):
    run_ranks(2, check, log=tmp_path / "log")


@slow
def test_ranks_load_one_after_another_and_all_hear_of_a_failure(model_folder, tmp_path):
    run_ranks(2, sharded_loading.in_turns, str(model_folder), log=tmp_path / "log")


@slow
@pytest.mark.parametrize("count", [2, 3])
def test_ranks_give_the_gradient_and_the_metrics_of_one_process(count, tmp_path):
    run_ranks(count, rank_checks.gradients, log=tmp_path / "log")


@slow
def test_a_sharded_policy_its_reference_and_its_engine_agree_with_plain_transformers(tmp_path):
    run_ranks(2, rank_checks.scoring_and_sampling, log=tmp_path / "log")


@slow
def test_in_bfloat16_ranks_have_the_rounded_weights_of_one_process(tmp_path):
    run_ranks(3, rank_checks.rounding, log=tmp_path / "log")


@slow
def test_qlora_on_two_ranks_has_the_gradient_of_one_process(model_folder, tmp_path):
    pytest.importorskip("bitsandbytes")
    run_ranks(2, rank_checks.quantised, model_folder, log=tmp_path / "log")


@slow
def test_8_bit_adamw_keeps_the_ranks_adapters_equal_and_refuses_sharded_weights(tmp_path):
    pytest.importorskip("bitsandbytes")
    run_ranks(2, rank_checks.eight_bits, log=tmp_path / "log")


@slow
def test_ranks_start_from_one_adapter_and_are_stopped_if_their_batches_differ(tmp_path):
    run_ranks(2, rank_checks.different_starts, log=tmp_path / "log")


@slow
def test_a_scalar_model_is_sharded_as_it_loads(model_folder, tmp_path):
    run_ranks(2, sharded_loading.scalar_model, str(model_folder), log=tmp_path / "log")


def torchrun(count, *args):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", str(count), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


@slow
@pytest.mark.gpu
def test_the_sharded_path_runs_on_one_nccl_rank(model_folder, tmp_path):
    torchrun(1, rank_checks.__file__, tmp_path / "checkpoints")
    flags = tiny_flags(model_folder, tmp_path, device="auto", dtype="auto", output_dir=tmp_path / "run")
    assert "1 ranks (cuda)" in torchrun(1, "-m", "rlkit", *flags)
    main(["resume", str(tmp_path / "run"), "--max_steps", "5"])
    assert [line["step"] for line in lines(tmp_path / "run/metrics.jsonl")] == [1, 2, 3, 4, 5]


def assert_close_runs(folder, expected):
    """Sums over ranks round differently. Adam magnifies that only for gradients that are all but 0."""
    assert any(line.get("grad_norm") for line in untimed(expected))
    assert relative_error(final_weights(folder), final_weights(expected)) < 1e-4
    for got, wanted in zip(untimed(folder), untimed(expected), strict=True):
        assert got == pytest.approx(wanted, rel=1e-3, abs=1e-5)


@slow
def test_torchrun_gives_the_run_of_one_process_and_one_log(model_folder, tmp_path, monkeypatch):
    flags = tiny_flags(model_folder, tmp_path, eval_data=tmp_path / "data.jsonl", eval_prompts=1, num_iterations=2)
    main([*flags, "--output_dir", str(tmp_path / "one")])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)
    assert torchrun(2, "-m", "rlkit", *flags).count("The model is in") == 1
    (folder,) = (tmp_path / "runs").iterdir()
    assert_close_runs(folder, tmp_path / "one")
    assert lines(folder / "eval.jsonl") == lines(tmp_path / "one/eval.jsonl")
    assert {path.name for path in folder.glob("checkpoints/*/shard*")} == {f"shard-{i}.safetensors" for i in (0, 1)}


@slow
@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("grpo", {"beta": 0.1}),
        ("ppo", {"beta": 0.1, "lora_r": 2}),
        ("ppo", {"critic_model": "tiny"}),
        ("distill", {"teacher_model": "teacher"}),
        ("expert-iteration", {"max_uses": 2}),
        *((recipe, STORED) for recipe in ("sft", "dpo", "reward-model")),
    ],
)
def test_every_recipe_stops_and_resumes_on_two_ranks_as_it_runs_on_one(recipe, options, model_folder, tmp_path):
    options = {key: {"tiny": model_folder, "teacher": tmp_path}.get(value, value) for key, value in options.items()}
    tiny_model(seed=1).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    flags, folder = tiny_flags(model_folder, tmp_path, recipe, max_steps=None, **options), tmp_path / "run"
    flags += ["--lr_scheduler_type", "constant"]
    main([*flags, "--output_dir", str(tmp_path / "one"), "--max_steps", "3"])
    run_ranks(2, main, [*flags, "--output_dir", str(folder), "--max_steps", "2"], log=tmp_path / "log")
    run_ranks(2, main, ["resume", str(folder), "--max_steps", "3"], log=tmp_path / "log")
    assert_close_runs(folder, tmp_path / "one")


@slow
@pytest.mark.parametrize("options", [{}, {"lora_r": 2}, {"max_staleness": 1, "learning_rate": 1e-9}])
def test_ranks_share_their_servers_and_each_update_is_sent_once(options, model_folder, tmp_path):
    options = {"learning_rate": 0.01, "prompts_per_step": 4} | options
    flags = tiny_flags(model_folder, tmp_path, engine="sglang-server", output_dir=tmp_path / "run", **options)
    with StandIn(model_folder, lora=True) as a, StandIn(model_folder, lora=True) as b:
        run_ranks(2, main, [*flags, "--engine_urls", a.url, b.url], log=tmp_path / "log")
    assert a.version == b.version != "default"
    for server in (a, b):
        routes = [route for route, _ in server.log]
        assert routes.count("load_lora_adapter" if "lora_r" in options else "update_weights_from_disk") == 4
        assert sum(route == "generate" and len(body["input_ids"]) < 300 for route, body in server.log) >= 16
    assert max(line["sampling/sampling_logp_difference/max"] for line in lines(tmp_path / "run/metrics.jsonl")) < 1e-3


@slow
def test_an_update_that_a_shared_server_refuses_saves_and_stops_all_ranks(model_folder, tmp_path):
    flags = tiny_flags(model_folder, tmp_path, engine="sglang-server", output_dir=tmp_path / "run")
    with StandIn(model_folder) as server:
        server.faults = {"pause_generation": [400, server.pause_generation]}
        processes = start_ranks(2, main, [*flags, "--engine_urls", server.url], log=tmp_path / "log")
        assert [finish(process, 60) for process in processes] == [1, 1]
    assert os.listdir(tmp_path / "run/checkpoints") == ["step-1"]


@slow
def test_ranks_may_also_name_servers_of_their_own(model_folder, tmp_path):
    with StandIn(model_folder) as a, StandIn(model_folder) as b:
        run_ranks(2, rank_checks.own_servers, model_folder, [[a.url], [b.url, a.url]], log=tmp_path / "log")
    assert [[route for route, _ in x.log].count("update_weights_from_disk") for x in (a, b)] == [2, 2]


@slow
def test_ranks_collect_ahead_with_no_prompt_lost_or_doubled(model_folder, tmp_path):
    flags = tiny_flags(model_folder, tmp_path, max_staleness=1, prompts_per_step=2, eval_data=tmp_path / "data.jsonl")
    run_ranks(2, main, [*flags, "--output_dir", str(tmp_path / "run"), "--eval_steps", "2"], log=tmp_path / "log")
    run_ranks(2, main, ["resume", str(tmp_path / "run"), "--max_steps", "8"], log=tmp_path / "log")
    trained = [group for _, group in {(x["step"], x["group"]) for x in lines(tmp_path / "run/rollouts.jsonl")}]
    assert len(trained) == len(set(trained)) == 16
    assert set(trained) >= set(range(14))
    assert max(line["staleness/max"] for line in lines(tmp_path / "run/metrics.jsonl")) == 1


@slow
@pytest.mark.parametrize("options", [{}, {"lora_r": 2, "merge_lora": True}])
def test_a_checkpoint_resumes_on_any_number_of_ranks(options, model_folder, tmp_path):
    flags, folder = tiny_flags(model_folder, tmp_path, max_steps=None, **options), tmp_path / "run"
    main([*flags, "--output_dir", str(tmp_path / "one"), "--max_steps", "4"])
    run_ranks(2, main, [*flags, "--output_dir", str(folder), "--max_steps", "1"], log=tmp_path / "log")
    main(["resume", str(folder), "--max_steps", "2"])
    run_ranks(3, main, ["resume", str(folder), "--max_steps", "3"], log=tmp_path / "log")
    run_ranks(2, main, ["resume", str(folder), "--max_steps", "4"], log=tmp_path / "log")
    assert_close_runs(folder, tmp_path / "one")


@slow
def test_a_signal_to_one_rank_saves_and_stops_all_and_the_run_goes_on_to_the_same_bits(model_folder, tmp_path):
    flags, log = tiny_flags(model_folder, tmp_path, reward="gated"), tmp_path / "log"
    run_ranks(2, main, [*flags, "--output_dir", str(tmp_path / "unbroken")], log=log)
    (tmp_path / "2.hang").touch()
    processes = start_ranks(2, main, [*flags, "--output_dir", str(tmp_path / "run")], log=log)
    wait_for((tmp_path / "2.reached").exists)
    os.kill(processes[1].pid, signal.SIGTERM)
    (tmp_path / "2.hang").unlink()
    assert [finish(process) for process in processes] == [143, 143]
    assert os.listdir(tmp_path / "run/checkpoints") == ["step-2"]
    run_ranks(2, main, ["resume", str(tmp_path / "run")], log=log)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@slow
def test_a_dead_rank_does_not_hang_the_others(model_folder, tmp_path):
    (tmp_path / "2.die").touch()
    flags = tiny_flags(model_folder, tmp_path, reward="gated", output_dir=tmp_path / "run")
    assert [finish(process, 60) for process in start_ranks(2, main, flags, log=tmp_path / "log")] == [1, 7]


@slow
def test_an_error_in_one_ranks_episodes_saves_and_stops_all(model_folder, tmp_path):
    (tmp_path / "env.py").write_text(
        "import os, rlkit\n"
        "class Broken:\n"
        "    def reset(self, task): return '' if task.id > 5 and os.environ['RANK'] == '1' else task.prompt\n"
        "    def step(self, message): return rlkit.Step(done=True)\n"
    )
    flags = tiny_flags(model_folder, tmp_path, env=f"{tmp_path}/env.py:Broken", output_dir=tmp_path / "run")
    assert [finish(process) for process in start_ranks(2, main, flags, log=tmp_path / "log")] == [2, 2]
    assert os.listdir(tmp_path / "run/checkpoints") == ["step-2"]
