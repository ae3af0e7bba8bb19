import pytest
import torch
from tiny import plain_scores, ragged_batch, tiny_model, tiny_policy

from rlkit import InputError
from rlkit.models import LoRA, Policy, Reference, load_frozen
from rlkit.transforms import ReferenceLogProb


def disturb(model):
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.05 * torch.randn_like(weight)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "jamba"])
def test_reference_keeps_the_log_probs_of_the_start(kind, device):
    policy, batch = Policy(tiny_model(kind).to(device)), ragged_batch()
    expected = plain_scores(policy.model, batch)[0].cpu()
    reference = Reference(policy)
    disturb(policy)
    assert not torch.allclose(policy.log_probs(batch), expected, atol=0.01)
    torch.testing.assert_close(
        ReferenceLogProb(reference)(batch)["tokens", "ref_log_prob"], expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_kl_is_zero_at_the_start_from_a_saved_adapter(model_folder, tmp_path, dtype, checkpointing):
    first, batch = Policy.from_pretrained(model_folder, lora=LoRA(4), dtype=dtype), ragged_batch()
    base = first.log_probs(batch)
    disturb(first)
    first.save_pretrained(tmp_path)
    policy = Policy.from_pretrained(tmp_path, dtype=dtype, gradient_checkpointing=checkpointing)
    reference, start = Reference(policy), policy.log_probs(batch)
    disturb(policy)
    assert torch.equal(reference.log_probs(batch), start)
    assert not torch.allclose(start, base, atol=0.01)


def test_under_lora_only_the_adapter_is_copied(model_folder):
    policy = Policy.from_pretrained(model_folder, lora=LoRA(4))
    shared = {weight.data_ptr() for weight in policy.parameters()}
    own = [name for name, w in Reference(policy)._policy.named_parameters() if w.data_ptr() not in shared]
    assert own
    assert all("lora_" in name for name in own)


def test_a_saved_reference_comes_back():
    batch, saved, other = ragged_batch(), Reference(tiny_policy(seed=0)), Reference(tiny_policy(seed=1))
    other.load_state_dict(saved.state_dict())
    assert torch.equal(other.log_probs(batch), saved.log_probs(batch))
    with pytest.raises(InputError, match="another model"):
        Reference(tiny_policy("qwen2")).load_state_dict(saved.state_dict())


def test_a_teacher_is_stored_in_bfloat16_and_scores_like_the_model(model_folder):
    teacher, batch = load_frozen(model_folder, torch.device("cpu"), torch.bfloat16), ragged_batch()
    assert {weight.dtype for weight in teacher.parameters()} == {torch.bfloat16}
    assert teacher.backbone.fast
    expected = Policy.from_pretrained(model_folder, dtype="float32").log_probs(batch)
    torch.testing.assert_close(teacher.log_probs(batch), expected, atol=0.03, rtol=0)
