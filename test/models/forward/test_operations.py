"""Under ``accumulate``, the gradient of the embeddings and the head is added in place."""

import pytest
import torch
from tiny import gradient, plain_scores, ragged_batch, relative_error, tiny_model

from rlkit import Policy
from rlkit.models.forward import operations


def accumulated(policy, batch):
    with policy.backbone.accumulate():
        for group in batch["group"].unique():
            policy(batch[batch["group"] == group]).log_prob.sum().backward()
    return gradient(policy)


@pytest.mark.parametrize("padding", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_tables_get_the_plain_gradient_in_place(tied, padding, device):
    batch = ragged_batch(groups=2)
    first = int(batch["tokens", "id"][0, 0])
    model = tiny_model(tie_word_embeddings=tied, pad_token_id=first if padding else None).to(device)
    expected, through_autograd = gradient(model, plain_scores(model, batch)[0].sum()), []
    tables = [model.lm_head.weight, model.get_input_embeddings().weight]
    nodes = [torch.autograd.graph.get_gradient_edge(table).node for table in tables]
    for node in nodes:
        node.register_prehook(lambda grads: through_autograd.append(grads[0] is not None))
    assert relative_error(accumulated(Policy(model), batch), expected) < 1e-4
    assert any(through_autograd) == (device == "cuda")  # There, the embeddings keep the stock operation.


@pytest.mark.parametrize("tied", [False, True])
def test_a_users_hook_sees_the_tables_gradient(tied):
    model, batch, seen = tiny_model(tie_word_embeddings=tied), ragged_batch(groups=2), []
    tables = {model.lm_head.weight, model.get_input_embeddings().weight}
    for table in tables:
        table.register_hook(lambda grad: 3 * grad)
    expected = gradient(model, plain_scores(model, batch)[0].sum())
    assert relative_error(accumulated(Policy(model), batch), expected) < 1e-4

    model = tiny_model(tie_word_embeddings=tied)
    model.lm_head.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
    assert not operations.can_add_in_place(model.lm_head.weight)
    accumulated(Policy(model), batch)
    assert torch.equal(seen[-1], model.lm_head.weight.grad)


def test_outside_accumulate_autograd_returns_the_gradient_and_stores_none():
    policy, batch = Policy(tiny_model()), ragged_batch(groups=1)
    expected = accumulated(policy, batch)
    policy.zero_grad()
    assert relative_error(gradient(policy, policy(batch).log_prob.sum()), expected) < 1e-4
    assert all(weight.grad is None for weight in policy.parameters())


def test_frozen_tables_get_no_gradient():
    model = tiny_model()
    model.lm_head.requires_grad_(False)
    accumulated(Policy(model), ragged_batch(groups=1))
    assert model.lm_head.weight.grad is None
