"""float16: its rounding keeps small updates, and loss scaling keeps small gradients."""

import copy

import pytest
import torch
import transformers
from engines.test_local import perturb, requests, worst_gap
from tiny import gradient, ragged_batch, relative_error, tiny_model

from rlkit import GroupAdvantage, GRPOLoss, Learner, LocalEngine, LoRA, Policy
from rlkit.errors import RunError
from rlkit.models.forward.attention import Layer, attend
from rlkit.models.forward.trunk import Trunk
from rlkit.models.weights.rounding import round_to_float16, rounded_in_place


def batch_of(size):
    batch = GroupAdvantage()(ragged_batch(groups=1))
    return batch.set(("tokens", "advantage"), batch["tokens", "advantage"] * size)


def stepped(model, dtype, batch, **settings):
    policy, seen = Policy(copy.deepcopy(model), dtype=dtype), []
    optimizer = torch.optim.SGD(policy.parameters(), 0.0)
    optimizer.register_step_pre_hook(lambda *_: seen.append([w.grad.clone() for w in policy.parameters()]))
    learner = Learner(GRPOLoss(policy), optimizer=optimizer, max_grad_norm=None, **settings)
    return learner, learner.step(batch), seen


@pytest.mark.parametrize(("start", "update"), [(0.3, 1e-6), (-0.02, 1e-6), (1.0, -1e-5)])
def test_an_update_far_below_one_unit_is_kept_on_average(start, update, device):
    before = torch.full((1000, 400), start, device=device).half()
    after = before.float() + update
    assert torch.equal(after.half(), before) and torch.equal(round_to_float16(before.float(), "a"), before)
    assert float((round_to_float16(after, "a").double() - before.double()).mean()) == pytest.approx(update, rel=0.15)


def test_a_shard_is_rounded_as_its_part_of_the_whole_and_comes_back_exactly():
    whole = torch.randn(300_000, generator=torch.Generator().manual_seed(0)) * 1e-3
    shard = whole[77:].clone()
    with rounded_in_place(shard, "a", 77, torch.float16):
        assert torch.equal(shard.half(), round_to_float16(whole, "a")[77:])
    assert torch.equal(shard, whole[77:])


@pytest.mark.parametrize("kind", ["llama", pytest.param("qwen3_moe", marks=pytest.mark.slow)])
@pytest.mark.parametrize("size", [1e-6, 1e3])
def test_every_weight_gets_its_gradient_however_small_or_large(kind, size, device, monkeypatch):
    """Through trunks, and the tables and experts that are added to in place. The large one overflows at first."""
    trunks, backward = [], Trunk.backward
    monkeypatch.setattr(Trunk, "backward", lambda trunk: trunks.append(backward(trunk)))
    model, batch = tiny_model(kind, initializer_range=0.05).to(device), batch_of(size)
    learner, metrics, (got,) = stepped(model, "float16", batch, token_budget=8)
    assert trunks and metrics["skipped_updates"] == 0 and (metrics["loss_scale"] < 2**16) == (size > 1)
    _, exact, (expected,) = stepped(model, "float32", batch)
    assert max(map(relative_error, got, expected)) < 0.05
    assert metrics["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.01) and "loss_scale" not in exact
    if size < 1:  # Without the scale, it is lost.
        unscaled = gradient(learner.objective, learner.objective(batch)["loss_objective"])
        assert relative_error(unscaled, torch.cat([x.flatten() for x in expected])) > 0.2


def test_the_scale_is_saved_and_a_true_nan_neither_lowers_it_nor_goes_unnoticed():
    learner, metrics, _ = stepped(tiny_model(num_hidden_layers=1), "float16", batch_of(100))
    resumed = Learner(GRPOLoss(policy := Policy(tiny_model(num_hidden_layers=1), dtype="float16")))
    resumed.load_state_dict(learner.state_dict())
    assert resumed.loss_scale.factor == metrics["loss_scale"] < 2**16
    policy.model.model.norm.weight.register_hook(lambda grad: grad * torch.nan)
    with pytest.raises(RunError, match="not finite in 3 updates"):
        for _ in range(3):
            assert resumed.step(batch_of(1))["skipped_updates"] == 1
    assert resumed.loss_scale.factor == metrics["loss_scale"]


def test_the_learner_the_engine_and_the_export_have_the_same_weights(tmp_path):
    policy = Policy(tiny_model("qwen2"), dtype="float16")
    Learner(GRPOLoss(policy), 1e-5).step(batch_of(1))
    (engine := LocalEngine(policy)).sync()
    policy.save_pretrained(tmp_path)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="auto")
    learners = policy.weights.trainable_view(policy.model)
    for name in ("lm_head", "model.layers.0.self_attn.o_proj"):
        weight, *others = (model.get_submodule(name).weight for model in (exported, learners, engine.snapshot.model))
        assert weight.dtype == torch.float16 and all(torch.equal(weight, other) for other in others)
        assert not torch.equal(weight, policy.model.get_submodule(name).weight.half())


def test_an_adapter_is_sampled_from_weights_that_the_cpu_cannot_pack():
    pytest.importorskip("peft")
    perturb(policy := Policy(LoRA(2).add_to(tiny_model("qwen2", num_hidden_layers=1)), dtype="float16"))
    assert worst_gap(LocalEngine(policy), requests()[::6]) < 0.05


def test_attention_scores_may_be_beyond_the_range_of_float16():
    q, k, v = torch.full((1, 2, 8), 100.0), torch.tensor([[[100.0] * 8, [99.0] * 8]]), torch.randn(1, 2, 8)
    out, _ = attend(q.half(), k.half(), v.half(), Layer(0, 0.3, None, None), None)
    torch.testing.assert_close(out, v[:, :1].expand(1, 2, 8).half())
