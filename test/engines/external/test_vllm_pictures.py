"""Pictures in the external engines. The slow tests need a real vLLM."""

import math

import pytest
import torch
from engines.test_local import perturb
from safetensors.torch import load_file, save_file
from served import vllm_server
from tiny_vision import noise, picture_prompts, plain_token_log_probs, prompt_of, tiny_vision_policy

from rlkit import LocalEngine, Policy, RunError
from rlkit.chat import Processor
from rlkit.engines import Request, Sampling, VLLMEngine, VLLMServerEngine
from rlkit.engines.external.vllm_pictures import collapsed
from rlkit.engines.external.vllm_worker import EXTENSION
from rlkit.model_input import ModelInput

CLOSE = 0.01
"""With torchvision, vLLM resizes a little otherwise than the tiny processors."""


def servable(kind="idefics3"):
    """vLLM's kernels need heads of 32."""
    return tiny_vision_policy(kind, train_vision=True, wide=True)


def as_published(policy, folder):
    """vLLM wants CLIP's weights under the names that checkpoints have, which a model learns only by loading one."""
    policy.save_pretrained(folder)
    weights = load_file(file := folder / "model.safetensors")
    save_file({name.replace("vision_tower.", "vision_tower.vision_model."): x for name, x in weights.items()}, file)
    return Policy.from_pretrained(folder, dtype="float32", train_vision=True)


def worst_gap(engine, policy):
    requests = [Request(ids, 3, seed, media=media) for seed, (ids, media) in enumerate(picture_prompts(policy))]
    gaps = []
    for request, answer in zip(requests, engine.generate(requests), strict=True):
        if policy.processor.placeholder not in answer.ids:
            expected = plain_token_log_probs(policy, [*request.prompt, *answer.ids], request.media)
            gaps += (expected[-len(answer.ids) :] - torch.tensor(answer.log_probs)).abs().tolist()
    return max(gaps)


@pytest.mark.parametrize("kind", ["idefics3", "gemma3"])
def test_a_collapsed_prompt_is_the_text_that_the_processor_expands(kind):
    policy = tiny_vision_policy(kind)
    prompt = ModelInput(*prompt_of(policy, "a\n", noise(0), noise(1), "\nb"))
    expected = policy.tokenizer.encode(f"a\n{policy.processor.token * 2}\nb", add_special_tokens=False)
    assert collapsed(policy.processor, prompt) == expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["idefics3", "llava", "qwen3_vl"])
def test_vllm_in_the_process_sees_pictures_with_the_present_tower(kind, tmp_path):
    pytest.importorskip("vllm")
    if kind == "qwen3_vl":
        pytest.importorskip("torchvision")
    policy = as_published(servable(kind), tmp_path) if kind == "llava" else servable(kind)
    with VLLMEngine(policy, 10**8) as engine:
        for _ in range(2):
            assert worst_gap(engine, policy) < CLOSE
            perturb(policy)
        ids, media = prompt_of(policy, "See ", noise(0), ".")
        ids = [policy.processor.placeholder, *ids]  # As if an earlier turn had sampled it.
        media = policy.processor.media(ids[1:], [noise(0)], offset=1)
        request = Request(ids, 1, sampling=Sampling(top_k=2), media=media)
        ((got,), (expected,)) = (x.generate([request]) for x in (engine, LocalEngine(policy)))
        assert sorted(chances(got)) == pytest.approx(sorted(chances(expected)), abs=CLOSE)


def chances(answer):
    """Of the two tokens that could be drawn."""
    return math.exp(answer.log_probs[0]), 1 - math.exp(answer.log_probs[0])


@pytest.mark.slow
def test_vllm_starts_on_a_multimodal_model_without_its_processor():
    pytest.importorskip("vllm")
    whole = servable()
    with VLLMEngine(Policy(whole.model), 10**8) as engine:
        (answer,) = engine.generate([Request([5, 6, 7], 3)])
    expected = plain_token_log_probs(whole, [5, 6, 7, *answer.ids], ())[2:]
    assert answer.log_probs == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.slow
def test_a_vllm_server_sees_pictures_or_says_that_its_processor_differs(tmp_path):
    policy = servable()
    policy.save_pretrained(tmp_path)
    flags = "--enable-scale-out", "--worker-extension-cls", EXTENSION
    with vllm_server(tmp_path, *flags) as (url, _):
        with VLLMServerEngine(policy, url) as engine:
            for _ in range(2):
                assert worst_gap(engine, policy) < CLOSE
                perturb(policy)
        other = Policy(policy.model, Processor(policy.processor.processor, None, {"do_image_splitting": False}))
        ids = [*other.processor.expansion(noise(0)).ids, 5]
        with VLLMServerEngine(other, url) as engine, pytest.raises(RunError, match="mm-processor-kwargs"):
            engine.generate([Request(ids, 1, media=other.processor.media(ids, [noise(0)]))])
