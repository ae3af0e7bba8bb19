"""Architectures with a trait that the common ones lack."""

import pytest
import torch
import transformers
from tiny import gradient, plain_log_probs, plain_scores, ragged_batch, relative_error, tiny_model

from rlkit import InputError, LocalEngine, LoRA, Policy
from rlkit.engines import Request


def clips_in_place():
    return tiny_model("olmo", clip_qkv=0.5)


def clips_a_norms_output_in_place():
    return tiny_model("olmoe", clip_qkv=0.5, num_experts=4, num_experts_per_tok=2)


def scales_queries_past_the_probes_length():
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 16}
    return tiny_model("ministral3", head_dim=8, rope_parameters=rope | {"llama_4_scaling_beta": 1.0})


def wraps_a_text_model():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=tiny_model("gemma3_text", final_logit_softcapping=None).config.to_dict(),
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


@pytest.mark.parametrize(
    "make", [clips_in_place, clips_a_norms_output_in_place, scales_queries_past_the_probes_length, wraps_a_text_model]
)
def test_the_fast_path_scores_and_samples_as_plain_transformers(make):
    model, batch = make(), ragged_batch()
    policy = Policy(model)
    assert policy.backbone.fast
    got, expected = policy(batch).log_prob, plain_scores(model, batch)[0]
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    assert relative_error(gradient(model, got.sum()), gradient(model, expected.sum())) < 1e-4

    prompt = list(range(5, 17))
    for drawn in LocalEngine(policy).generate([Request(prompt, 10, seed) for seed in range(2)]):
        full = plain_log_probs(model, prompt + drawn.ids)[len(prompt) - 1 :]
        assert drawn.log_probs == pytest.approx(full[range(len(drawn.ids)), drawn.ids].tolist(), abs=1e-4)


def test_a_token_that_the_model_lacks_is_explained():
    with pytest.raises(InputError, match="resize_token_embeddings"):
        LocalEngine(Policy(tiny_model(vocab_size=100))).generate([Request([3, 100], 2)])


@pytest.mark.parametrize("lora", [None, LoRA(2)])
def test_the_engine_samples_rightly_from_a_model_that_recomputes_its_layers(model_folder, lora, device):
    policy = Policy.from_pretrained(
        model_folder, device=device, dtype="float32", lora=lora, gradient_checkpointing=True
    )
    prompt = list(range(5, 17))
    for drawn in LocalEngine(policy).generate([Request(prompt, 10, seed) for seed in range(2)]):
        full = plain_log_probs(policy.model.eval(), prompt + drawn.ids)[len(prompt) - 1 :]
        assert drawn.log_probs == pytest.approx(full[range(len(drawn.ids)), drawn.ids].tolist(), abs=1e-4)
