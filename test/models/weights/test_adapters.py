"""Any adapter that peft opens gives peft's log-probs in the learner, the engine and the exports, or is refused."""

import json

import pytest
import torch
from engines.test_local import gap, requests
from tiny import gradient, plain_scores, ragged_batch, relative_error, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from rlkit import InputError, LocalEngine, LoRA, Policy, Reference, ScalarModel
from rlkit.engines.local.snapshot import Snapshot

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ADAPTERS = {
    "tied head": {"target_modules": ["q_proj", "lm_head"]},
    "tied embeddings": {"target_modules": ["embed_tokens"]},
    "whole tables": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "whole norms": {"modules_to_save": ["input_layernorm"]},
    "token rows": {"trainable_token_indices": [4, 5, 9]},
    "resized, whole tables": {"modules_to_save": ["embed_tokens", "lm_head"], "vocabulary": 270},
    "resized, token rows": {"trainable_token_indices": [4, 268], "vocabulary": 270},
    "ranks and scales": {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}, "use_rslora": True},
    "biases": {"bias": "all", "kind": "qwen2", "target_modules": "all-linear"},
    "experts": {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "kind": "qwen3_moe"},
    "scaled embeddings": {"target_modules": ["embed_tokens"], "kind": "gemma2"},
}


def saved_adapter(folder, kind="llama", vocabulary=None, auto=AutoModelForCausalLM, **settings):
    """peft's model, which is saved in ``folder / "adapter"`` with no tokenizer."""
    tiny_model(kind, auto=auto, num_labels=1, initializer_range=0.1).save_pretrained(folder / "base")
    tiny_tokenizer().save_pretrained(folder / "base")
    model = auto.from_pretrained(folder / "base", attn_implementation="eager")
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    settings = {"r": 4, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder / "adapter")
    return model


@pytest.mark.parametrize("name", ADAPTERS)
def test_it_is_scored_sampled_and_exported_as_under_peft(name, tmp_path):
    model, batch = saved_adapter(tmp_path, **ADAPTERS[name]), ragged_batch(groups=1)
    expected, load = plain_scores(model, batch)[0], {"device": "cpu", "attn_implementation": "eager"}
    policy = Policy.from_pretrained(tmp_path / "adapter", dtype="float32", **load)
    assert policy.backbone.fast
    assert relative_error(gradient(policy, policy(batch).log_prob.sum()), gradient(model, expected.sum())) < 1e-3
    policy.save_pretrained(tmp_path / "merged", merge=True)
    policy.save_pretrained(tmp_path / "again")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", attn_implementation="eager")
    again = Policy.from_pretrained(tmp_path / "again", dtype="float32", **load)
    for got in (*(x.log_probs(batch) for x in (policy, Reference(policy), again)), plain_scores(merged, batch)[0]):
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)

    rounded = Policy.from_pretrained(tmp_path / "adapter", dtype="bfloat16", **load)
    assert (rounded.log_probs(batch) - expected).abs().mean() < 0.02
    assert torch.equal(Reference(rounded).log_probs(batch), rounded.log_probs(batch))
    assert gradient(rounded, rounded(batch).log_prob.sum()).isfinite().all()
    for sampler, limit in ((policy, 1e-3), (rounded, 0.2)):
        asked = requests()[:2]
        assert max(gap(model, *pair) for pair in zip(asked, LocalEngine(sampler).generate(asked), strict=True)) < limit


@pytest.mark.parametrize(
    "settings", [{"use_dora": True}, {"lora_bias": True, "kind": "qwen2"}, {"alora_invocation_tokens": [4]}]
)
def test_a_variant_of_lora_is_refused_at_loading(settings, tmp_path):
    saved_adapter(tmp_path, **settings)
    with pytest.raises(InputError, match="plain LoRA only"):
        Policy.from_pretrained(tmp_path / "adapter")


@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "k_proj", "v_proj"]])
def test_an_adapter_whose_weights_do_not_all_find_their_place_is_refused(targets, tmp_path):
    saved_adapter(tmp_path)
    path = tmp_path / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"target_modules": targets}))
    with pytest.raises(InputError, match=r"does not fit LlamaForCausalLM.*[kv]_proj"):
        Policy.from_pretrained(tmp_path / "adapter")


def test_an_adapter_keeps_the_settings_that_its_model_was_loaded_with(model_folder, tmp_path):
    rope, batch = {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}, ragged_batch(groups=1)
    policy = Policy.from_pretrained(model_folder, lora=LoRA(2), dtype="float32", rope_parameters=rope)
    assert not torch.equal(
        policy.log_probs(batch), Policy.from_pretrained(model_folder, dtype="float32").log_probs(batch)
    )
    for folder in ("first", "second"):
        policy.save_pretrained(tmp_path / folder)
        again = Policy.from_pretrained(tmp_path / folder, dtype="float32")
        assert torch.equal(again.log_probs(batch), policy.log_probs(batch))
        policy = again


def test_a_reward_models_adapter_opens_as_one_and_not_as_a_policy(tmp_path):
    model = saved_adapter(tmp_path, auto=AutoModelForSequenceClassification, task_type="SEQ_CLS")
    batch = ragged_batch(groups=1)[:1]
    expected = model(input_ids=batch["tokens", "id"][:, : batch["length"][0]]).logits[:, 0]
    torch.testing.assert_close(ScalarModel.from_pretrained(tmp_path / "adapter", dtype="float32")(batch), expected)
    with pytest.raises(InputError, match="adapter of a reward model"):
        Policy.from_pretrained(tmp_path / "adapter")


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_by_default_a_mixtures_experts_learn(kind):
    policy = Policy(LoRA(r=2).add_to(tiny_model(kind)))
    policy(ragged_batch(groups=1)).log_prob.sum().backward()
    learning = [name for name, w in policy.named_parameters() if w.grad is not None and w.grad.any()]
    assert sum(".experts." in name for name in learning) == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_where_weights_are_not_packed_the_engine_copies_only_the_adapter(dtype):
    policy = Policy(LoRA(r=2).add_to(tiny_model().to(dtype)))
    snapshot, own = Snapshot(policy, fast=True, packs=False), {weight.data_ptr() for weight in policy.parameters()}
    snapshot.load()
    places = {name: weight.data_ptr() for name, weight in snapshot.model.named_parameters()}
    copied = [name for name, place in places.items() if place not in own]
    assert len(copied) == sum(weight.requires_grad for weight in policy.parameters())
    assert all(name.endswith((".down.weight", ".up.weight")) for name in copied)
    for weight in policy.parameters():
        weight.data += weight.requires_grad
    assert not dict(snapshot.model.named_parameters())[copied[1]].any()
    snapshot.load()
    assert (dict(snapshot.model.named_parameters())[copied[1]] == 1).all()
    assert places == {name: weight.data_ptr() for name, weight in snapshot.model.named_parameters()}
