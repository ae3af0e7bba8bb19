"""What the contract leaves out, against a real vLLM."""

import random
import re
import tempfile

import psutil
import pytest
import torch
from engines.test_local import WARM, perturb, requests, worst_gap
from served import servable_policy, vllm_server

from rlkit.engines import Request, Sampling, VLLMEngine, VLLMServerEngine
from rlkit.errors import InputError, RunError

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def vllm():
    return pytest.importorskip("vllm")


@pytest.mark.parametrize("lora", [False, True])
def test_in_bfloat16_it_wakes_with_the_new_weights_and_leaves_nothing_behind(lora, tmp_path, monkeypatch):
    """On a CPU, sleep stops vLLM's scheduler and frees nothing."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    policy = servable_policy("qwen3", lora, "bfloat16")
    before = torch.get_rng_state().tolist(), random.getstate()
    with VLLMEngine(policy, 10**8) as engine:
        assert (torch.get_rng_state().tolist(), random.getstate()) == before
        with pytest.raises(InputError, match=r"0\.01 to 2, not 3"):
            engine.add(Request([4], 1, sampling=Sampling(3)))
        engine.sleeps = True
        for _ in range(2):
            perturb(policy)
            assert 0 < worst_gap(engine, requests()) < 0.5
            engine.rest()
            assert engine.llm.llm_engine.is_sleeping()
    assert not list(tmp_path.glob("rlkit*"))
    # Python's resource tracker ends with the process.
    assert all("resource_tracker" in " ".join(child.cmdline()) for child in psutil.Process().children())
    assert not torch.distributed.is_initialized()


def test_a_process_group_of_the_learners_is_left_alone(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    with pytest.raises(InputError, match="VLLMServerEngine"):
        VLLMEngine(servable_policy())


def test_a_wrong_option_is_named():
    with pytest.raises(InputError, match="max_model_length"):
        VLLMEngine(servable_policy(), max_model_length=5)


def test_a_faulty_server_and_a_killed_one_stop_the_run_with_their_name(vllm, tmp_path):
    servable_policy().save_pretrained(tmp_path / "model")
    with vllm_server(tmp_path / "model") as (url, kill):
        if vllm.__version__.startswith("0.32"):  # Without rlkit's extension, it keeps its old tied head.
            with VLLMServerEngine(servable_policy(), url) as engine:
                assert worst_gap(engine, requests()) < 1e-3
                perturb(engine.policy)
                with pytest.raises(RunError, match="disagrees with the learner"):
                    engine.sync()
        with VLLMServerEngine(servable_policy(), url, weights_dir=tmp_path, retries=2) as engine:
            engine.add(Request([4, 5], 2000, 0, WARM))
            for _ in range(5):
                assert not engine.step()
            kill()
            with pytest.raises(RunError, match=f"vLLM server at {re.escape(url)} failed, with no retry left of 2"):
                for _ in range(2000):
                    engine.step()
            perturb(engine.policy)
            with pytest.raises(RunError, match=re.escape(url)):
                engine.sync()
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
