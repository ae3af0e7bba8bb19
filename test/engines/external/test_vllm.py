"""What the contract leaves out, against a real vLLM."""

import random
import re
import tempfile

import numpy as np
import psutil
import pytest
import torch
import transformers
from engines.test_local import WARM, gap, perturb, requests, worst_gap
from served import servable_family, servable_policy, vllm_server
from shrunken import shrunken_config
from tiny import tiny_tokenizer

from rlkit import LoRA, Policy
from rlkit.engines import Generation, Request, Sampling, VLLMEngine, VLLMServerEngine
from rlkit.engines.external.weights import write_adapter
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


def median_gap(engine):
    """In bfloat16, rounding alone sends some to another expert."""
    asked = [Request([4, 5, 6 + seed], 1 + seed % 3, seed, WARM) for seed in range(32)]
    gaps = [gap(engine.policy.model, *pair) for pair in zip(asked, engine.generate(asked), strict=True)]
    return np.median(gaps)


@pytest.mark.parametrize(
    "kind, dtype, limit",
    [("qwen3_moe", "float32", 1e-3), ("gpt_oss", "float32", 1e-3), ("qwen3_5_moe_text", "bfloat16", 0.1)],
)
def test_a_mixtures_weights_arrive_at_each_update(kind, dtype, limit):
    if kind.startswith("qwen3_5"):
        pytest.importorskip("torchvision")
    policy = Policy(servable_family(kind), dtype=dtype)
    with VLLMEngine(policy, 10**8) as engine:
        for _ in range(2):
            assert median_gap(engine) < limit
            for name, weight in policy.named_parameters():
                weight.data += torch.randn_like(weight) * (3 if "sinks" in name else 0.05 * (".experts." in name))
            policy.mark_updated()


def test_the_experts_that_vllm_reports_go_with_their_tokens():
    """vLLM records them only on a GPU. Here its core is made to report each position's number."""
    policy = Policy(servable_family("qwen3_moe"), tiny_tokenizer())
    with VLLMEngine(policy, 10**8) as engine:
        core, read = engine.llm.llm_engine, {}
        get_output = core.engine_core.get_output

        def with_experts():
            outputs = get_output()
            for output in outputs.outputs:
                state = core.output_processor.request_states[output.request_id]
                start = read.get(output.request_id, 0)
                read[output.request_id] = stop = start + 1 if start else len(state.prompt_token_ids)
                output.routed_experts = (np.arange(start, stop)[:, None, None] % 7 + [[1, 0]] * 4).astype(np.uint8)
            return outputs

        engine._check.tolerance, core.engine_core.get_output = torch.inf, with_experts
        engine.add(request := Request([4, 5, 6], 9, 0, WARM))
        for _ in range(3):
            assert not engine.step()
        perturb(policy)
        while not (done := dict(engine.step())):
            pass
        assert len(set(done[request].versions)) == 2
        assert np.concatenate(done[request].experts)[:, 3, 0].tolist() == [i % 7 + 1 for i in range(11)]


def test_an_adapter_on_the_text_model_of_qwen3_5_reaches_the_whole_checkpoint(vllm, tmp_path, monkeypatch):
    pytest.importorskip("torchvision")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    text, config = servable_family("qwen3_5_text"), shrunken_config("qwen3_5")
    config.text_config = text.config
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(tmp_path / "model")
    policy = Policy(LoRA(8, 8).add_to(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")))
    perturb(policy)
    write_adapter(policy, tmp_path / "adapter")

    settings = {"skip_tokenizer_init": True, "language_model_only": True, "enable_lora": True, "enforce_eager": True}
    settings |= {"kv_cache_memory_bytes": 10**8, "gpu_memory_utilization": 0.01, "max_model_len": 256}
    llm = vllm.LLM(str(tmp_path / "model"), dtype="bfloat16", **settings)
    request, gaps = Request([4, 5, 6], 8), []
    try:
        for adapter in (None, vllm.lora.request.LoRARequest("new", 1, str(tmp_path / "adapter"))):
            params = vllm.SamplingParams(max_tokens=8, logprobs=0, detokenize=False, ignore_eos=True, temperature=0)
            (drawn,) = llm.generate({"prompt_token_ids": request.prompt}, params, lora_request=adapter)[0].outputs
            log_probs = [table[token].logprob for token, table in zip(drawn.token_ids, drawn.logprobs, strict=True)]
            gaps.append(gap(policy.model, request, Generation(list(drawn.token_ids), log_probs)))
    finally:
        llm.llm_engine.engine_core.shutdown()
    assert gaps[1] < 0.1 < 0.3 < gaps[0]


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
