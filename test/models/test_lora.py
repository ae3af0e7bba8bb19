import pytest
import torch
from engines.test_local import perturb, requests, worst_gap
from shrunken import shrunken_model
from tiny import gradient, plain_scores, ragged_batch, relative_error
from transformers import AutoModelForCausalLM

from rlkit import GroupAdvantage, GRPOLoss, InputError, Learner, LocalEngine, LoRA, Policy

peft = pytest.importorskip("peft")


def trained(folder, **options):
    torch.manual_seed(0)
    policy = Policy.from_pretrained(folder, lora=LoRA(4), **{"dtype": "float32", "device": "cpu"} | options)
    Learner(GRPOLoss(policy), 0.01, epochs=2).step(GroupAdvantage()(ragged_batch()))
    return policy


@pytest.mark.parametrize("merge", [False, True])
def test_the_export_gives_the_learners_log_probs(model_folder, tmp_path, merge, device):
    policy, batch = trained(model_folder, device=device), ragged_batch(seed=1, groups=1)
    policy.save_pretrained(tmp_path, merge=merge)
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    assert not torch.allclose(plain_scores(base, batch)[0], policy.log_probs(batch), atol=0.1)
    assert (tmp_path / "adapter_config.json").exists() != merge
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path) if merge else peft.PeftModel.from_pretrained(base, tmp_path)
    torch.testing.assert_close(plain_scores(loaded.cpu(), batch)[0], policy.log_probs(batch), atol=1e-4, rtol=0)


def test_checkpointing_recomputes_layers_and_keeps_the_gradient(model_folder, device):
    gradients, calls = [], []
    for checkpointing in (False, True):
        policy, seen = trained(model_folder, device=device, gradient_checkpointing=checkpointing), []
        policy.causal_lm.model.layers[0].self_attn.register_forward_hook(lambda *_, seen=seen: seen.append(1))
        gradients.append(gradient(policy, policy(ragged_batch()).log_prob.sum()))
        calls.append(len(seen))
    assert calls == [1, 2]
    assert relative_error(*gradients) < 1e-3


def test_a_bfloat16_base_is_bit_identical_after_100_syncs(model_folder, tmp_path):
    policy = trained(model_folder, dtype="bfloat16")
    engine = LocalEngine(policy)
    for _ in range(100):
        policy.mark_updated()
        engine.sync()
    policy.save_pretrained(tmp_path, merge=True)
    assert engine.version == policy.version
    base = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.bfloat16)
    frozen = [weight for weight in policy.parameters() if not weight.requires_grad]
    assert all(torch.equal(a, b) for a, b in zip(frozen, base.parameters(), strict=True))


def test_unknown_target_modules_are_explained(model_folder):
    with pytest.raises(InputError, match="Cannot add LoRA"):
        Policy.from_pretrained(model_folder, lora=LoRA(target_modules=["nothing"]))


def adapter(folder, lora):
    policy = Policy.from_pretrained(folder, lora=lora)
    return torch.cat([weight.flatten() for weight in policy.parameters() if weight.requires_grad])


def test_an_adapters_seed_alone_decides_its_start(model_folder):
    first, state = adapter(model_folder, LoRA(2)), torch.get_rng_state()
    assert not torch.equal(first, adapter(model_folder, LoRA(2, seed=1)))
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(1)
    assert torch.equal(first, adapter(model_folder, LoRA(2)))


def test_all_linear_may_stand_in_a_list(model_folder):
    assert torch.equal(adapter(model_folder, LoRA(2, target_modules=["all-linear"])), adapter(model_folder, LoRA(2)))


def test_pefts_config_is_pointed_to_ours(model_folder):
    with pytest.raises(InputError, match=r"rlkit\.LoRA.*LoraConfig"):
        adapter(model_folder, peft.LoraConfig(r=4))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jamba", "longcat_flash"])
def test_a_layer_whose_owner_reads_its_weight_gets_no_adapter(kind):
    policy = Policy(LoRA(2).add_to(shrunken_model(kind)))
    perturb(policy)
    policy.model.eval()
    assert worst_gap(LocalEngine(policy), requests()[::4]) < 1e-4
    policy(ragged_batch(groups=1)).log_prob.sum().backward()
    assert all(weight.grad is not None for weight in policy.parameters() if weight.requires_grad)
