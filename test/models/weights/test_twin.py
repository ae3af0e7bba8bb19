"""What other libraries do to a model does not make a twin compute with the original's modules."""

import functools
import types

import pytest
import torch
from engines.test_local import perturb, requests, worst_gap
from tiny import plain_scores, ragged_batch, tiny_model, tiny_tokenizer

from rlkit import LocalEngine, Policy, Reference


def halved(self, x):
    return type(self).forward(self, x) / 2


def closure(module):
    original = module.forward
    return lambda x: original(x) / 2


PATCHES = {
    "bound": lambda module: types.MethodType(halved, module),
    "partial": lambda module: functools.partial(halved, module),
    "closure": closure,
    "default": lambda module: lambda x, module=module: halved(module, x),
    "compiled": lambda module: torch.compile(types.MethodType(halved, module), backend="eager"),
}


@pytest.mark.parametrize("patch", PATCHES)
def test_a_forward_set_on_an_instance_runs_on_the_twins_weights(patch):
    model, batch = tiny_model(), ragged_batch(groups=1)
    for module in (model.model.layers[0].mlp, model.model.norm):
        module.forward = PATCHES[patch](module)
    policy = Policy(model, tiny_tokenizer())
    with torch.compiler.set_stance("force_eager"):
        reference, start = Reference(policy), plain_scores(model, batch)[0]
        perturb(policy)
        torch.testing.assert_close(reference.log_probs(batch), start, atol=1e-4, rtol=0)
        assert worst_gap(LocalEngine(policy), requests()) < 1e-3


@pytest.mark.parametrize("how", ["method", "wrapper", "forward"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_compiling_a_layer_later_changes_no_score_and_no_export(how, dtype):
    policy, batch = Policy(tiny_model(), dtype=dtype), ragged_batch(groups=1)
    expected, layers = (policy.log_probs(batch), dict(policy.named_weights())), policy.model.model.layers
    if how == "method":
        layers[0].compile(backend="eager")
    elif how == "wrapper":
        layers[0] = torch.compile(layers[0], backend="eager")
    else:
        layers[0].forward = torch.compile(layers[0].forward, backend="eager")
    torch.testing.assert_close((policy.log_probs(batch), dict(policy.named_weights())), expected, atol=0, rtol=0)
    assert torch.equal(Reference(policy).log_probs(batch), expected[0])
