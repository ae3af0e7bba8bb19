"""What holds for every loss on sampled rows."""

import pytest
import torch
from pytest import approx
from tabular import row, total
from tiny import gradient, ragged_batch, relative_error, tiny_model, tiny_policy
from transformers import AutoModelForSequenceClassification
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from rlkit import GAE, CriticValue, DistillLoss, GroupAdvantage, GRPOLoss, InputError, Learner, PPOLoss
from rlkit.data import from_rows
from rlkit.models import Policy, ScalarModel, Scores, ValueHead
from rlkit.objectives import Clip, Masked, SequenceMean, Truncated


class OneToken(torch.nn.Module):
    """A policy over a vocabulary of four, with no context."""

    def __init__(self):
        super().__init__()
        self.logits = torch.nn.Parameter(torch.tensor([0.3, -1.0, 1.2, 0.0]))

    def forward(self, batch):
        log_prob = self.logits.log_softmax(0)[batch["tokens", "id"]] * batch["tokens", "sampled"]
        return Scores(log_prob, torch.zeros_like(log_prob), None)


@pytest.mark.parametrize("stale", [False, True])
@pytest.mark.parametrize("make", [DistillLoss, lambda policy, **more: GRPOLoss(policy, beta=1.0, **more)])
def test_expected_kl_and_its_gradient_are_those_of_kl_from_policy_to_reference(make, stale):
    policy, reference = OneToken(), torch.tensor([0.1, 0.4, 0.2, 0.3])
    now = policy.logits.softmax(0)
    old, engine = torch.tensor([[0.3, 0.1, 0.4, 0.2], [0.4, 0.2, 0.3, 0.1]]) if stale else (now.detach(),) * 2
    fields = {"ref_log_prob": reference.log(), "engine_log_prob": engine.log(), "advantage": torch.zeros(4)}
    fields |= {"old_log_prob": old.log()} if stale else {}
    batch = from_rows([row("-s", {name: [float(x[i])] for name, x in fields.items()}) for i in range(4)])
    batch["tokens", "id"][:, 1] = torch.arange(4)
    # Each token once, weighted by the chance that the engine draws it: the exact expectation.
    got = total(make(policy, correction=Truncated(100))(batch.set("loss_weight", engine)))
    exact = (now * (now / reference).log()).sum()
    assert got.item() == approx(exact.item(), rel=1e-5)
    assert relative_error(gradient(policy, got), gradient(policy, exact)) < 1e-5


def test_distillation_learns_from_a_token_that_the_teacher_finds_far_likelier():
    policy = OneToken()
    policy.logits.data[1] = -25
    loss = total(DistillLoss(policy)(from_rows([row("-s", {"ref_log_prob": [-1.0]})])))
    log_prob = policy.logits.log_softmax(0)[1]
    assert relative_error(gradient(policy, loss), gradient(policy, (log_prob.item() + 1) * log_prob)) < 1e-5


def head(policy):
    critic = ValueHead(policy)
    torch.nn.init.normal_(critic.head.weight, std=0.1)
    return critic


def model_critic(policy):
    return ScalarModel(tiny_model(seed=1, auto=AutoModelForSequenceClassification, num_labels=1).to(policy.device))


OBJECTIVES = {
    "dapo": GRPOLoss.dapo,
    "dr_grpo": lambda policy: GRPOLoss.dr_grpo(policy, 20),
    "gspo": lambda policy: GRPOLoss.gspo(policy, trust_region=Clip(0.05, 0.05)),
    "cispo": GRPOLoss.cispo,
    "sapo": GRPOLoss.sapo,
    "masked": lambda policy: GRPOLoss(policy, correction=Masked(1.2, 0.8), trust_region=Clip(delta=1.4)),
    "kl": lambda policy: GRPOLoss(policy, beta=0.5),
    "entropy": lambda policy: GRPOLoss(policy, entropy_coef=0.5),
    "router": lambda policy: GRPOLoss(policy, router_aux_loss_coef=0.5),
    "ppo_head": lambda policy: PPOLoss(policy, head(policy)),
    "ppo_model": lambda policy: PPOLoss(policy, model_critic(policy), aggregation=SequenceMean()),
    "distill": DistillLoss,
}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_gradient_does_not_depend_on_micro_batches_or_on_skipped_rows(name, device):
    policy = Policy(tiny_model("qwen3_moe" if name == "router" else "llama").to(device))
    objective, batch = OBJECTIVES[name](policy), ragged_batch()
    batch["masked"] = batch["episode"] == 5
    for field in ("old_log_prob", "engine_log_prob", "ref_log_prob"):
        noise = 0.3 * torch.randn(batch["tokens", "id"].shape) * batch["tokens", "sampled"]
        batch["tokens", field] = policy.log_probs(batch) + noise
    batch = GAE()(CriticValue(objective.critic)(batch)) if "ppo" in name else GroupAdvantage()(batch)
    batch["tokens", "advantage"][batch["group"] == 0] = 0
    whole = total(objective(batch))
    expected = gradient(objective, whole)
    for budget in (1, 40, 10_000):
        seen, optimizer = [], torch.optim.SGD(objective.parameters(), lr=0)
        optimizer.register_step_pre_hook(lambda *_, seen=seen: seen.append(gradient(objective)))
        metrics = Learner(objective, optimizer=optimizer, max_grad_norm=None, token_budget=budget).step(batch)
        assert relative_error(seen[0], expected) < 1e-4
        assert metrics["loss"] == approx(whole.item(), abs=1e-5)


def test_rows_without_an_advantage_skip_the_backward_pass():
    batch = ragged_batch()
    batch["reward"][batch["group"] == 1] = 0.1
    loss = GRPOLoss(tiny_policy())
    assert torch.equal(loss.needs_gradient(loss.weigh(GroupAdvantage()(batch))), batch["group"] != 1)


@pytest.mark.parametrize(("kind", "checkpointing"), [("qwen3_moe", False), ("qwen3_moe", True), ("gpt_oss", False)])
def test_router_loss_is_the_load_balancing_loss_of_each_episode_alone(kind, checkpointing, device):
    model, batch = tiny_model(kind).to(device), GroupAdvantage()(ragged_batch(groups=1))
    episodes = []
    for episode in batch["episode"].unique():
        rows = batch[batch["episode"] == episode]
        layers = [[], []]
        for ids, sampled in zip(rows["tokens", "id"], rows["tokens", "sampled"], strict=True):
            logits = model.model(input_ids=ids[None].to(device), output_router_logits=True).router_logits
            for layer, values in zip(layers, logits, strict=True):
                layer.append(values[:-1][sampled[1:]])
        episodes += [load_balancing_loss_func((torch.cat(layer),), 4, 2) for layer in layers]
    expected = 0.1 * torch.stack(episodes).mean()
    if checkpointing:
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    got = GRPOLoss(Policy(model), router_aux_loss_coef=0.1, aggregation=SequenceMean())(batch)["loss_router"]
    assert got.item() == approx(expected.item(), rel=1e-5)
    assert relative_error(gradient(model, got), gradient(model, expected)) < 1e-3


def test_router_loss_is_refused_for_a_dense_model():
    with pytest.raises(InputError, match="mixture of experts"):
        GRPOLoss(tiny_policy(), router_aux_loss_coef=0.1)
