import copy
import math

import pytest
import torch
from tiny import gradient, plain_scores, ragged_batch, relative_error, tiny_model, tiny_policy

from rlkit import GroupAdvantage, GRPOLoss, InputError, Learner, Policy, RunError, SFTLoss
from rlkit.data import from_rows
from rlkit.data.storage import load_state, save_state
from rlkit.objectives import Constant, SequenceMean, TokenMean
from rlkit.training import Schedule


@pytest.fixture
def batch():
    return GroupAdvantage()(ragged_batch())


def weights(module):
    return torch.cat([weight.detach().flatten() for weight in module.parameters()])


def stepped_gradient(objective, batch, **options):
    learner, seen = Learner(objective, **{"max_grad_norm": None} | options), []
    learner.optimizer.register_step_pre_hook(lambda *_: seen.append(gradient(objective)))
    metrics = learner.step(batch)
    return seen[0], metrics


def by_hand(model, batch, aggregation):
    """The policy gradient, an episode at a time."""
    sums = (plain_scores(model, batch)[0] * batch["tokens", "advantage"].to(model.device)).sum(1).cpu()
    episodes = [batch["episode"] == episode for episode in batch["episode"].unique()]
    totals = torch.stack([sums[rows].sum() for rows in episodes])
    lengths = torch.stack([batch["tokens", "sampled"][rows].sum() for rows in episodes])
    divisor = {TokenMean: lengths.float().mean(), SequenceMean: lengths, Constant: 12}[type(aggregation)]
    return gradient(model, -(totals / divisor).mean())


@pytest.mark.parametrize("aggregation", [TokenMean(), SequenceMean(), Constant(12)], ids=str)
@pytest.mark.parametrize("token_budget", [1, 40, 10_000])
def test_the_gradient_does_not_depend_on_micro_batches(batch, aggregation, token_budget, device):
    policy = Policy(tiny_model().to(device))
    expected = by_hand(policy.model, batch, aggregation)
    got, metrics = stepped_gradient(GRPOLoss(policy, aggregation=aggregation), batch, token_budget=token_budget)
    assert relative_error(got, expected) < 1e-4
    assert metrics["grad_norm"] == pytest.approx(float(expected.norm()), rel=1e-4)


def test_rows_without_an_advantage_skip_the_backward_pass_and_still_count(batch):
    batch["tokens", "advantage"][batch["group"] != 1] = 0
    policy, with_gradient = tiny_policy(), []
    expected, entropy = by_hand(policy.model, batch, TokenMean()), plain_scores(policy.model, batch)[1].detach()
    policy.register_forward_pre_hook(
        lambda _, args: with_gradient.extend(args[0]["group"].tolist() * torch.is_grad_enabled())
    )
    got, metrics = stepped_gradient(GRPOLoss(policy), batch)
    assert set(with_gradient) == {1}
    assert relative_error(got, expected) < 1e-4
    assert metrics["entropy"] == pytest.approx(float(entropy[batch["tokens", "sampled"]].mean()), rel=1e-5)


def test_what_is_not_an_objective_on_a_policy_is_explained():
    with pytest.raises(InputError, match=r"Learner\(GRPOLoss\(policy\)\)"):
        Learner(tiny_policy())
    with pytest.raises(InputError, match="Wrap it in Policy"):
        Learner(GRPOLoss(tiny_model()))


def test_the_gradient_is_clipped(batch):
    policy = tiny_policy()
    expected = by_hand(policy.model, batch, TokenMean())
    got, _ = stepped_gradient(GRPOLoss(policy), batch, max_grad_norm=0.01)
    assert relative_error(got, expected * 0.01 / expected.norm()) < 1e-4


def test_small_updates_move_a_model_that_was_stored_in_bfloat16(batch):
    policy = Policy(tiny_model().bfloat16())
    before = weights(policy)
    Learner(GRPOLoss(policy), 1e-6).step(batch)
    assert (weights(policy) != before).float().mean() > 0.95


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_non_finite_step_is_skipped_and_three_in_a_row_stop_the_run(batch, value):
    bad = batch.clone()
    bad["tokens", "advantage"][0] = value
    learner = Learner(GRPOLoss(tiny_policy()), 1e-2)
    assert [learner.step(x)["skipped_updates"] for x in (bad, bad, batch)] == [1, 1, 0]
    before = weights(learner.objective)
    assert [learner.step(bad)["skipped_updates"] for _ in range(2)] == [1, 1]
    with pytest.raises(RunError, match="not finite in 3 updates"):
        learner.step(bad)
    assert torch.equal(weights(learner.objective), before)


@pytest.mark.parametrize("broken", ["loss", "grad_norm"])
def test_a_step_is_skipped_when_only_its_loss_or_only_its_gradient_is_not_finite(batch, broken):
    objective = GRPOLoss(tiny_policy())
    if broken == "loss":
        objective.register_forward_hook(lambda _, __, output: output.set("loss_other", torch.tensor(math.inf)))
    else:
        next(objective.parameters()).register_hook(lambda grad: grad * math.nan)
    before = weights(objective)
    metrics = Learner(objective, 1e-2).step(batch)
    assert [name for name in ("loss", "grad_norm") if not math.isfinite(metrics[name])] == [broken]
    assert metrics["skipped_updates"] == 1
    assert torch.equal(weights(objective), before)


@pytest.mark.parametrize(
    ("kind", "factors"),
    [("constant", [0.5, 1, 1, 1, 1]), ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]), ("cosine", [0.5, 1, 1, 0.75, 0.25])],
)
def test_the_learning_rate_follows_the_schedule(batch, kind, factors):
    learner = Learner(GRPOLoss(tiny_policy()), 1e-3, schedule=Schedule(kind, warmup_steps=2, max_steps=5))
    assert [learner.step(batch)["learning_rate"] for _ in factors] == pytest.approx([1e-3 * x for x in factors])


def test_each_epoch_sees_each_row_once_against_the_first_weights(batch):
    policy, seen = tiny_policy(), []
    start = plain_scores(policy.model, batch)[0].sum().item()
    objective = GRPOLoss(policy)
    objective.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    Learner(objective, 1e-2, epochs=2, mini_batches=3).step(batch)
    assert policy.version == 6
    assert sorted(x for part in seen for x in part["episode"].tolist()) == sorted(2 * batch["episode"].tolist())
    assert sum(float(part["tokens", "old_log_prob"].sum()) for part in seen) == pytest.approx(2 * start, rel=1e-5)
    assert "old_log_prob" not in batch["tokens"].keys()  # noqa: SIM118


def test_a_saved_learner_goes_on_to_the_same_bits_with_a_users_optimiser(batch, tmp_path):
    def build(seed):
        objective = GRPOLoss(tiny_policy(seed=seed))
        return Learner(objective, optimizer=torch.optim.SGD(objective.parameters(), 0.1, 0.9), mini_batches=2)

    first, second = build(0), build(1)
    first.step(batch)
    first.optimizer.param_groups[0]["lr"] = 0.03
    save_state(first.state_dict(), tmp_path / "state", "learner", 1)
    second.load_state_dict(load_state(tmp_path / "state", "learner", 1))
    assert (second.steps, second.objective.model.version) == (1, 1)
    assert first.step(batch) == second.step(batch)
    assert torch.equal(weights(first.objective), weights(second.objective))
    with pytest.raises(InputError, match="another model"):
        Learner(GRPOLoss(tiny_policy(hidden_size=16))).load_state_dict(first.state_dict())


@pytest.mark.parametrize("epochs", [1, 2])
def test_an_update_that_runs_out_of_memory_is_done_again_with_fewer_tokens(batch, epochs):
    policy, calls = tiny_policy(), []
    expected = by_hand(policy.model, batch, TokenMean())

    def allocate(_, args):
        calls.append(len(args[0]))
        if len(calls) == 3 or calls[-1] > 8:  # The third call comes after a part of the gradient has been added.
            raise torch.OutOfMemoryError

    policy.register_forward_pre_hook(allocate)
    got, _ = stepped_gradient(GRPOLoss(policy), batch, token_budget=160, epochs=epochs)
    assert max(calls) > 8
    assert relative_error(got, expected) < 1e-4


def test_a_row_that_cannot_fit_stops_the_run_with_a_remedy(batch):
    def allocate(*_):
        raise torch.OutOfMemoryError

    policy = tiny_policy()
    policy.register_forward_pre_hook(allocate)
    with pytest.raises(RunError, match="gradient_checkpointing"):
        Learner(GRPOLoss(policy)).step(batch)


@pytest.mark.gpu
def test_a_gpu_that_really_runs_out_of_memory_gives_the_same_gradient(caplog):
    ids = torch.randint(264, (256, 256), generator=torch.Generator().manual_seed(0)).tolist()
    rows = [{"tokens": {"id": row, "sampled": [False] + [True] * 255}, "reward": i % 3} for i, row in enumerate(ids)]
    batch, model = GroupAdvantage()(from_rows(rows)), tiny_model(intermediate_size=8192, initializer_range=0.05).cuda()
    expected, _ = stepped_gradient(GRPOLoss(Policy(copy.deepcopy(model))), batch, token_budget=2048)
    torch.cuda.empty_cache()
    # The whole batch has 2 GiB in each activation of a feed-forward layer.
    allowed = (torch.cuda.memory_reserved() + 2**31) / torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(allowed)
    try:
        got, _ = stepped_gradient(GRPOLoss(Policy(model)), batch, token_budget=2**16)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Out of memory" in caplog.text
    assert relative_error(got, expected) < 1e-3


class OwnTerms(GRPOLoss):
    def terms(self, run):
        return super().terms(run)


@pytest.mark.parametrize(
    ("make", "passes"),
    [(GRPOLoss, 20), (SFTLoss, 20), (GRPOLoss.gspo, 1), (OwnTerms, 1)],
    ids=["grpo", "sft", "gspo", "own"],
)
def test_an_episode_of_many_rows_is_split_over_passes_where_the_loss_allows_it(make, passes):
    tokens = {"sampled": [False] + [True] * 49, "advantage": [1.0] * 50}
    batch = from_rows([{"tokens": tokens | {"id": range(i, i + 50)}, "episode": 0, "part": i} for i in range(20)])
    policy, sizes, got = tiny_policy(), [], []
    loss = make(policy)
    expected = gradient(policy, loss(batch)["loss_objective"])
    policy.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    learner = Learner(loss, token_budget=60, max_grad_norm=None)
    learner.optimizer.register_step_pre_hook(lambda *_: got.append(gradient(policy)))
    learner.step(batch)
    assert sizes == [20 // passes] * passes
    assert relative_error(got[0], expected) < 1e-4
