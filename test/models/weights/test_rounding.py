"""bfloat16 learns as float32 does, and the learner, the engine and the export have the same weights."""

import pytest
import torch
from engines.test_local import requests
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from tiny import FAST, PLAIN, gradient, plain_scores, ragged_batch, relative_error, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM

from rlkit import GroupAdvantage, GRPOLoss, Learner, LocalEngine, LoRA, Policy, Reference, SFTLoss
from rlkit.models.forward import kernels
from rlkit.models.weights import view as weights
from rlkit.models.weights.rounding import round_to_bfloat16, rounded_in_place


def published(kind="llama", **settings):
    """With bfloat16 values, as checkpoints have."""
    model = tiny_model(kind, **settings)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    return model


def test_a_bfloat16_value_is_unchanged_and_any_other_goes_to_a_neighbour(device):
    torch.manual_seed(0)
    exact = torch.cat([torch.randn(300_000), torch.tensor([0.0, -0.0, torch.inf, -torch.inf])]).to(device)
    assert torch.equal(round_to_bfloat16(exact.bfloat16().float(), "a"), exact.bfloat16())
    got = round_to_bfloat16(exact, "a")[:-2].float()
    assert ((got - exact[:-2]).abs() <= exact[:-2].abs() * 2**-7).all()
    assert round_to_bfloat16(torch.full((9,), torch.nan, device=device), "a").isnan().all()


@pytest.mark.parametrize("start", [0.3, -0.3, 1.0])
@pytest.mark.parametrize("update", [1e-5, -1e-4])
def test_an_update_far_below_one_unit_is_kept_on_average(start, update):
    before = torch.full((1000, 400), start).bfloat16()
    after = before.float() + update
    assert torch.equal(after.bfloat16(), before)
    moved = (round_to_bfloat16(after, "a").double() - before.double()).mean()
    assert float(moved) == pytest.approx(update, rel=0.15)


def test_the_noise_is_fixed_for_ever_and_differs_between_weights():
    """Stored runs resume with it, so these values may never change."""
    half_way = torch.full((16,), 1 + 2**-8)
    assert (round_to_bfloat16(half_way, "a") > 1).int().tolist() == [0, 0, 0, 1, 1, 0, 1, 1, 0, 0, 1, 0, 0, 1, 1, 1]
    assert not torch.equal(round_to_bfloat16(half_way, "a"), round_to_bfloat16(half_way, "b"))


@given(st.integers(0, 300_000), st.integers(0, 300_000))
def test_a_shard_is_rounded_as_its_part_of_the_whole_and_comes_back_exactly(a, b):
    whole, (start, stop) = torch.randn(300_000, generator=torch.Generator().manual_seed(0)), sorted((a, b))
    shard = whole[start:stop].clone()
    with rounded_in_place(shard, "a", start):
        assert torch.equal(shard, round_to_bfloat16(whole, "a")[start:stop].float())
    assert torch.equal(shard, whole[start:stop])


@pytest.mark.parametrize("packed", [False, True])
def test_a_small_addend_is_kept_on_average_in_a_bfloat16_product(packed, device):
    torch.manual_seed(0)
    x, weight = (torch.randn(size, 64, device=device).bfloat16() for size in (512, 1024))
    weight = kernels.pack(weight, torch.bfloat16) if packed else weight
    zero, small = (torch.full((512, 1024), value, device=device).bfloat16() for value in (0.0, 2**-10))
    moved = kernels.linear_onto(small, x, weight, None).double() - kernels.linear_onto(zero, x, weight, None).double()
    assert float(moved.mean()) == pytest.approx(2**-10, rel=0.1)


def fall(dtype, lora, rate, tmp_path):
    """In the learner, and of the merged export under plain transformers in float32."""
    model, batch = published(hidden_size=128, intermediate_size=256, initializer_range=0.1), ragged_batch(groups=8)
    batch["temperature"] = torch.ones(len(batch))
    policy = Policy(LoRA().add_to(model) if lora else model, dtype=dtype)
    learner, totals = Learner(SFTLoss(policy), rate), []
    for steps in (0, 5):
        for _ in range(steps):
            learner.step(batch)
        policy.save_pretrained(tmp_path, merge=True)
        export = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=policy.dtype).float()
        totals.append(torch.stack([policy.log_probs(batch).sum(), plain_scores(export, batch)[0].sum().detach()]))
    return totals[1] - totals[0]


@pytest.mark.parametrize(("lora", "rate"), [(False, 1e-6), (True, 1e-5)])
def test_the_loss_falls_in_bfloat16_as_in_float32(lora, rate, tmp_path):
    share = fall("bfloat16", lora, rate, tmp_path) / fall("float32", lora, rate, tmp_path)
    assert share.tolist() == pytest.approx([1, 1], abs=0.15)


@pytest.mark.parametrize("kind", [*FAST, *PLAIN])
def test_the_engine_the_export_and_the_reference_have_the_learners_weights(kind, tmp_path):
    policy, batch = Policy(tiny_model(kind), tiny_tokenizer(), "bfloat16"), ragged_batch(groups=1)
    policy.save_pretrained(tmp_path)
    assert {weight.dtype for weight in load_file(tmp_path / "model.safetensors").values()} == {torch.bfloat16}
    again = Policy.from_pretrained(tmp_path, dtype="bfloat16", device="cpu", attn_implementation="eager")
    torch.testing.assert_close(dict(again.named_weights()), dict(policy.named_weights()), atol=0, rtol=0)
    assert torch.equal(again.log_probs(batch), policy.log_probs(batch))
    assert torch.equal(Reference(policy).log_probs(batch), policy.log_probs(batch))
    first, second = (LocalEngine(x).generate(requests()[:2]) for x in (policy, again))
    assert [x.log_probs for x in first] == [x.log_probs for x in second]


@pytest.mark.parametrize("kind", [*FAST, *PLAIN])
def test_the_gradient_is_that_of_the_rounded_weights(kind):
    model, batch = published(kind, initializer_range=0.05), ragged_batch(groups=1)
    got = gradient(model, Policy(model, dtype="bfloat16")(batch).log_prob.sum())
    assert relative_error(got, gradient(model, plain_scores(model, batch)[0].sum())) < 0.05


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_frequent_tokens_embedding_adds_its_gradient_in_float32(kind):
    model, batch = published(kind, tie_word_embeddings=False, initializer_range=0.05), ragged_batch(groups=30)
    batch["tokens", "id"] %= 2
    table = model.get_input_embeddings()
    got = gradient(table, Policy(model, dtype="bfloat16")(batch).log_prob.sum())
    assert not torch.equal(got, got.bfloat16().float())


def test_untrained_weights_are_exported_to_the_bit(tmp_path):
    published().bfloat16().save_pretrained(tmp_path / "start")
    tiny_tokenizer().save_pretrained(tmp_path / "start")
    policy = Policy.from_pretrained(tmp_path / "start", dtype="bfloat16")
    policy.model.model.layers[0].requires_grad_(False)
    Learner(SFTLoss(policy), 1e-3).step(ragged_batch())
    policy.save_pretrained(tmp_path / "end")
    start, end = (load_file(tmp_path / name / "model.safetensors") for name in ("start", "end"))
    assert {name for name in start if torch.equal(start[name], end[name])} >= {x for x in start if ".0." in x}
    assert not torch.equal(*(x["model.layers.1.mlp.up_proj.weight"] for x in (start, end)))


def test_an_update_of_many_passes_rounds_each_weight_once(monkeypatch):
    policy, names = Policy(tiny_model(), dtype="bfloat16"), []
    monkeypatch.setattr(weights, "round_to_bfloat16", lambda w, name: names.append(name) or round_to_bfloat16(w, name))
    Learner(GRPOLoss(policy), token_budget=20).step(GroupAdvantage()(ragged_batch()))
    assert sorted(names) == sorted(name for name, _ in policy.model.named_parameters())
    assert policy.weights._kept is None


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("epochs", [1, 2])
def test_before_the_weights_move_the_ratio_is_exactly_one(lora, epochs):
    """GSPO's clip is narrower than bfloat16's noise between two layouts of the same rows."""
    model, batch = tiny_model(hidden_size=64), GroupAdvantage()(ragged_batch(groups=8))
    batch["tokens", "advantage"] *= batch["group"][:, None] != 2
    policy, ratios = Policy(LoRA().add_to(model) if lora else model, dtype="bfloat16"), []
    loss = GRPOLoss.gspo(policy)
    terms = loss.terms
    loss.terms = lambda run: ratios.append(run.log_ratio.abs().max()) or terms(run)
    metrics = Learner(loss, 0.0, token_budget=24, mini_batches=4, epochs=epochs).step(batch)
    assert max(ratios) == 0 == metrics["clip_ratio/region_mean"]


def test_a_reference_that_was_saved_in_float32_is_rounded_as_the_policy_is():
    policy, batch = Policy(tiny_model(), dtype="bfloat16"), ragged_batch(groups=1)
    reference = Reference(Policy(tiny_model(seed=1), dtype="bfloat16"))
    reference.load_state_dict(Reference(Policy(tiny_model())).state_dict())
    assert torch.equal(reference.log_probs(batch), policy.log_probs(batch))
