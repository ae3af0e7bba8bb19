"""The fast rotary and norm are taken only where they are the model's own."""

import copy
import functools

import pytest
import torch
from tiny import gradient, plain_scores, ragged_batch, relative_error, tiny_model
from transformers.models.falcon_h1.modeling_falcon_h1 import FalconH1RMSNormGated
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama import modeling_llama as llama

from rlkit import LocalEngine, Policy
from rlkit.engines import Request
from rlkit.models.forward import operations, stock
from rlkit.models.forward.fused import fuse


@pytest.fixture
def turns(monkeypatch):
    """Has an entry for each call of the fast rotary on a tiny model's four heads."""
    calls, rotary = [], operations.rotary
    monkeypatch.setattr(
        operations, "rotary", lambda q, *rest: calls.extend([1] * (q.shape[1] == 4)) or rotary(q, *rest)
    )
    return calls


@pytest.mark.parametrize(
    ("kind", "taken"),
    # Cohere interleaves its pairs, GPT-NeoX turns a part of each head, and OLMo 2 rounds differently.
    [("llama", True), ("qwen2", True), ("qwen3", True), ("cohere", False), ("gpt_neox", False), ("olmo2", False)],
)
def test_which_architectures_take_it_to_learn_and_to_sample(kind, taken, turns):
    policy = Policy(tiny_model(kind))
    policy(ragged_batch(groups=1))
    assert len(turns) == 2 * taken
    LocalEngine(policy).generate([Request([3, 4], 1)])
    assert len(turns) == 6 * taken
    policy.model(input_ids=torch.tensor([[3, 4]]))
    assert len(turns) == 6 * taken


def test_it_equals_llamas_for_any_tables(device):
    torch.manual_seed(0)
    q, k = (torch.randn(2, 5, heads, 8, device=device).transpose(1, 2).requires_grad_() for heads in (4, 2))
    tables, grads = torch.randn(2, 2, 5, 8, device=device), (torch.randn_like(q), torch.randn_like(k))
    got, expected = operations.rotary(q, k, *tables), llama.apply_rotary_pos_emb(q, k, *tables)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, (q, k), grads) for x in (got, expected)))


def assert_plain_gradient(model, part):
    policy, batch = Policy(model), ragged_batch(groups=1)
    assert policy.backbone.fast
    got, expected = (gradient(part, x.sum()) for x in (policy(batch).log_prob, plain_scores(model, batch)[0]))
    assert relative_error(got, expected) < 1e-4


def test_tables_that_are_learned_keep_their_gradient():
    model = tiny_model()
    rope = model.model.rotary_emb
    rope.gain = torch.nn.Parameter(torch.ones(8))
    rope.register_forward_hook(lambda module, _, tables: tuple(module.gain * table for table in tables))
    assert_plain_gradient(model, rope)


def test_a_decorator_on_the_attention_is_not_dropped():
    class Halved(llama.LlamaAttention):
        @functools.wraps(llama.LlamaAttention.forward)
        def forward(self, *args, **options):
            output, weights = super().forward(*args, **options)
            return output / 2, weights

    model = tiny_model()
    model.model.layers[0].self_attn.__class__ = Halved
    assert_plain_gradient(model, model)


class EpsilonOutsideNorm(llama.LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


class GroupedNorm(llama.LlamaRMSNorm):
    def forward(self, x):
        return self.weight * torch.rms_norm(x.unflatten(-1, (-1, 8)), [8], eps=self.variance_epsilon).flatten(-2)


class GatedNorm(llama.LlamaRMSNorm):
    def forward(self, x, gate=None):
        return super().forward(x if gate is None else x * gate)


def test_which_norms_are_rms_norms():
    assert stock.rms_norm(llama.LlamaRMSNorm(16, 1e-5)) == (1e-5, 0)
    assert stock.rms_norm(Gemma3RMSNorm(16, 1e-6)) == (1e-6, 1)
    for other in (EpsilonOutsideNorm(16), GroupedNorm(16), GatedNorm(16), torch.nn.LayerNorm(16, bias=False)):
        assert stock.rms_norm(other) is None


@pytest.mark.parametrize("gate_first", [False, True])
@pytest.mark.parametrize("groups", [1, 2])
def test_a_gated_norm_keeps_its_values_and_gradients(groups, gate_first):
    torch.manual_seed(0)
    norm, inputs = FalconH1RMSNormGated(12, 0.1, groups, not gate_first), torch.randn(2, 1, 5, 12, requires_grad=True)
    norm.weight.data.normal_()
    assert stock.rms_norm(norm) == (0.1, groups, gate_first)
    fuse(fast := copy.copy(norm), torch.float32)
    got, expected, direction = fast(*inputs), norm(*inputs), torch.randn(1, 5, 12)
    assert got.grad_fn.next_functions[0][0].name().startswith("GatedRMSNorm")
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, [inputs, norm.weight], direction) for x in (got, expected)))
