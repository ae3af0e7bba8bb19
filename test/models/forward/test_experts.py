"""Grouped products. The oracle is each architecture's own loop over its experts."""

import copy

import pytest
import torch
from engines.test_local import perturb, requests, worst_gap
from shrunken import shrunken_model
from tiny import gradient, plain_scores, ragged_batch, relative_error

from rlkit import LocalEngine, LoRA, Policy
from rlkit.models.forward import experts

# Gated; transposed, interleaved and with biases; without a gate; with gates before the experts.
KINDS = ["qwen3_moe", "gpt_oss", "nemotron_h", "llama4_text"]


def layer_and_inputs(kind, tokens=11):
    layer = next(module for module in shrunken_model(kind).modules() if experts.is_experts(module))
    chosen = torch.rand(tokens, 6).topk(2).indices  # The last two experts get no token.
    return layer, torch.randn(tokens, 32, requires_grad=True), chosen, torch.rand(tokens, 2, requires_grad=True)


@pytest.mark.parametrize("form", ["loop", "large", "in place", "kernel"])
@pytest.mark.parametrize("kind", KINDS[:3])
def test_each_form_of_the_product_equals_the_stock_loop(kind, form, monkeypatch):
    monkeypatch.setattr(experts, "_LARGE", 0 if form == "large" else 10**9)
    monkeypatch.setattr(experts, "_has_kernel", lambda *_: form == "kernel")
    layer, x, chosen, gates = layer_and_inputs(kind)
    inputs, towards = [x, gates, *layer.parameters()], torch.randn_like(x)
    expected = layer(x, chosen, gates)
    for _ in range(2):
        got = experts.forward(layer, torch.float32, form == "in place", x, chosen, gates)
        got.backward(towards)
    torch.testing.assert_close(got, expected)
    for tensor, grad in zip(inputs, torch.autograd.grad(expected, inputs, towards), strict=True):
        torch.testing.assert_close(tensor.grad, 2 * grad)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_the_form_for_gpus_reads_no_value_on_the_host(kind, monkeypatch):
    layer, x, chosen, gates = layer_and_inputs(kind)
    inputs = layer.to("meta", torch.bfloat16), torch.bfloat16, False, x.to("meta"), chosen.to("meta"), gates.to("meta")
    with pytest.raises(NotImplementedError, match="meta"):
        experts.forward(*inputs)
    monkeypatch.setattr(experts, "_has_kernel", lambda *_: True)
    assert experts.forward(*inputs).shape == x.shape


@pytest.mark.gpu
def test_decoding_in_cuda_graphs_agrees_with_the_plain_model():
    engine = LocalEngine(Policy(shrunken_model("qwen3_moe", num_experts=2).cuda(), dtype="bfloat16"))
    assert engine.decoder.uses_graphs == (torch.cuda.get_device_capability()[0] in (9, 10))
    assert worst_gap(engine, requests()) < 0.3


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_on_experts_trains_and_samples_as_peft_computes_it(kind):
    pytest.importorskip("peft")
    policy, batch = Policy(LoRA(2).add_to(shrunken_model(kind))), ragged_batch(groups=2, size=2)
    frozen = copy.deepcopy({name: w for name, w in policy.named_parameters() if not w.requires_grad})
    perturb(policy)
    got, expected = policy(batch).log_prob, plain_scores(policy.model.eval(), batch)[0]
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    adapters = [w for name, w in policy.named_parameters() if ".experts." in name and w.requires_grad]
    ours, pefts = (torch.autograd.grad(scores.sum(), adapters, retain_graph=True) for scores in (got, expected))
    assert adapters and all(relative_error(*pair) < 1e-4 for pair in zip(ours, pefts, strict=True))
    assert relative_error(gradient(policy, got.sum()), gradient(policy, expected.sum())) < 1e-4
    assert worst_gap(LocalEngine(policy), requests()[::3]) < 1e-4
    torch.testing.assert_close({name: w for name, w in policy.named_parameters() if name in frozen}, frozen)
