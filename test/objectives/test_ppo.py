import pytest
import torch
from pytest import approx
from tabular import Given, row
from tiny import gradient, plain_scores, ragged_batch, tiny_policy

from rlkit import GAE, CriticValue, InputError, Learner, PPOLoss, ValueHead
from rlkit.data import from_rows
from rlkit.models.forward.backbone import Backbone


class GivenValues(torch.nn.Module):
    def __init__(self, values):
        super().__init__()
        self.value = torch.nn.Parameter(torch.tensor([values]))

    def values(self, batch):
        return self.value


@pytest.mark.parametrize(
    ("cliprange", "errors", "slopes"),
    [(0.2, [0.9**2, 0.8**2, 1.5**2], [-0.9, 0, -1.5]), (None, [0.9**2, 0.5**2, 1.5**2], [-0.9, -0.5, -1.5])],
)
def test_a_value_stops_learning_once_it_has_moved_far_towards_its_target(cliprange, errors, slopes):
    fields = {"value": [0, 0, 0], "value_target": [1, 1, 1], "advantage": [1, 1, 1], "old_log_prob": [-1, -1, -1]}
    batch, critic = from_rows([row("-sss", fields)]), GivenValues([9.0, 0.1, 0.5, -0.5])
    policy = Given(torch.tensor([[1.0, 1.0, 1.25, 0.5]]).log() - 1)
    output = PPOLoss(policy, critic, vf_coef=0.3, cliprange_value=cliprange)(batch)
    assert output["loss_objective"].item() == approx(-(1 + 1.2 + 0.5) / 3)
    assert output["loss_critic"].item() == approx(0.3 * sum(errors) / 2 / 3)
    assert gradient(critic, output["loss_critic"]).tolist() == approx([0] + [0.3 * slope / 3 for slope in slopes])


@pytest.mark.parametrize("epochs", [1, 3])
def test_a_value_head_costs_one_pass_for_each_batch_and_none_for_each_update(monkeypatch, epochs):
    policy, passes, read = tiny_policy(), [], Backbone.read
    monkeypatch.setattr(Backbone, "read", lambda *args, **options: passes.append(1) or read(*args, **options))
    critic = ValueHead(policy)
    batch = GAE()(CriticValue(critic, policy if epochs > 1 else None)(ragged_batch()))
    Learner(PPOLoss(policy, critic), epochs=epochs).step(batch)
    assert len(passes) == 1 + epochs


def test_a_value_head_reads_the_state_before_each_token():
    policy, batch = tiny_policy(), ragged_batch()
    critic = ValueHead(policy)
    torch.nn.init.normal_(critic.head.weight)
    CriticValue(critic, policy, token_budget=30)(batch)
    with torch.no_grad():
        after = critic.head(policy.model.model(batch["tokens", "id"]).last_hidden_state)[..., 0]
        log_prob, _ = plain_scores(policy.model, batch)
    expected = after.roll(1, 1) * batch["tokens", "sampled"]
    torch.testing.assert_close(batch["tokens", "value"], expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(batch["tokens", "old_log_prob"], log_prob, atol=1e-4, rtol=0)


def test_the_critic_has_its_own_learning_rate():
    policy = tiny_policy()
    critic, before = ValueHead(policy), policy.model.model.norm.weight.clone()
    batch = GAE()(CriticValue(critic)(ragged_batch()))
    metrics = Learner(PPOLoss(policy, critic, critic_learning_rate=0.01), learning_rate=1e-4).step(batch)
    # Adam's first step moves each weight by the learning rate.
    assert critic.head.bias.item() == approx(0.01, rel=1e-3)
    assert (policy.model.model.norm.weight - before).abs().max().item() == approx(1e-4, rel=1e-2)
    assert metrics["critic/grad_norm"] > 0


def test_another_policys_head_is_refused():
    with pytest.raises(InputError, match="another policy"):
        PPOLoss(tiny_policy(), ValueHead(tiny_policy()))
