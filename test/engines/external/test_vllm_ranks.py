"""Two CPU ranks, with a real vLLM."""

import subprocess
import sys

import pytest
from launch import lines, run_ranks, tiny_flags
from served import servable_policy, vllm_server

from rlkit.cli.main import main
from rlkit.engines.external.vllm_worker import EXTENSION

pytestmark = pytest.mark.slow


@pytest.fixture
def flags(tmp_path):
    pytest.importorskip("vllm")
    servable_policy().save_pretrained(tmp_path / "model")
    options = {"learning_rate": 0.01, "max_steps": 3, "eval_data": tmp_path / "data.jsonl", "eval_prompts": 1}
    return tiny_flags(tmp_path / "model", tmp_path, **options)


def assert_follows_the_learner(folder):
    steps = lines(folder / "metrics.jsonl")
    assert len(steps) == 3 and all(step["grad_norm"] > 0 for step in steps)
    assert max(step["sampling/sampling_logp_difference/max"] for step in steps) < 1e-3


def assert_runs_ahead(flags, folder):
    """The run would stop if vLLM disagreed with the learner after an update."""
    run_ranks(2, main, [*flags, "--max_staleness", "1", "--output_dir", str(folder)], log=folder.with_name("log"))
    assert max(step["staleness/max"] for step in lines(folder / "metrics.jsonl")) == 1


def test_under_torchrun_each_rank_has_a_vllm(flags, tmp_path):
    flags += ["--engine", "vllm", "--engine_memory_gb", "0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", "2", "-m", "rlkit", *flags]
    done = subprocess.run([*command, "--output_dir", tmp_path / "run"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-6000:]
    assert_follows_the_learner(tmp_path / "run")
    assert_runs_ahead([*flags, "--lora_r", "2"], tmp_path / "ahead")


def test_two_ranks_share_one_vllm_server(flags, tmp_path):
    with vllm_server(tmp_path / "model", "--worker-extension-cls", EXTENSION) as (url, _):
        flags += ["--engine", "vllm-server", "--engine_urls", url]
        run_ranks(2, main, [*flags, "--output_dir", str(tmp_path / "run")], log=tmp_path / "log")
        assert_follows_the_learner(tmp_path / "run")
        assert_runs_ahead(flags, tmp_path / "ahead")
