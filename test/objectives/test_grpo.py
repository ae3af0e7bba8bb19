"""Each loss on numbers small enough to work by hand."""

import math

import pytest
import torch
from pytest import approx
from tabular import Given, row, total

from rlkit import GRPOLoss, InputError
from rlkit.data import from_rows
from rlkit.objectives import CISPO, SAPO, Clip, Constant, Masked, SequenceMean, Truncated

RATIOS = [0.5, 1.1, 1.5, 0.5, 1.1, 6.0]
ADVANTAGES = [2.0, 2.0, 2.0, -1.0, -1.0, -1.0]
OLD = 0.1


def evaluate(make, batch):
    """The loss, its gradient in each sampled token's log-prob, and the metrics."""
    policy = Given(batch["tokens", "current"])
    output = make(policy)(batch)
    total(output).backward()
    assert not policy.log_prob.grad[~batch["tokens", "sampled"]].any()
    return total(output).item(), policy.log_prob.grad[batch["tokens", "sampled"]].tolist(), output["metrics"]


def tokens(ratios, advantages, **more):
    current = [math.log(OLD * ratio) for ratio in ratios]
    return {"current": current, "old_log_prob": [math.log(OLD)] * len(ratios), "advantage": advantages, **more}


def six_tokens(**more):
    return from_rows([row("-sss-sss", tokens(RATIOS, ADVANTAGES, **more))])


def sixths(values):
    return approx([value / 6 for value in values], abs=1e-6)


def test_clip_stops_tokens_that_moved_with_their_advantage():
    loss, gradient, metrics = evaluate(GRPOLoss.dapo, six_tokens())
    assert loss == approx((-2 * (0.5 + 1.1 + 1.28) + (0.8 + 1.1 + 6)) / 6)
    assert gradient == sixths([-1, -2.2, 0, 0, 1.1, 6])
    assert metrics["clip_ratio/high_mean"].tolist() == [0, 0, 1, 0, 0, 0]
    assert metrics["clip_ratio/low_mean"].tolist() == [0, 0, 0, 1, 0, 0]


def test_dual_clip_bounds_a_negative_advantage():
    loss, gradient, _ = evaluate(lambda policy: GRPOLoss(policy, trust_region=Clip(delta=3)), six_tokens())
    assert loss == approx((-2 * (0.5 + 1.1 + 1.28) + (0.8 + 1.1 + 3)) / 6, rel=1e-5)
    assert gradient == sixths([-1, -2.2, 0, 0, 1.1, 0])


def test_cispo_caps_the_weight_and_every_token_keeps_a_gradient():
    loss, gradient, _ = evaluate(GRPOLoss.cispo, six_tokens())
    weights = [-1, -2.2, -3, 0.5, 1.1, 5]
    assert gradient == sixths(weights)
    assert loss == approx(sum(w * math.log(OLD * r) for w, r in zip(weights, RATIOS, strict=True)) / 6, rel=1e-5)


def test_sapo_gates_each_sign_at_its_own_temperature():
    loss, gradient, _ = evaluate(GRPOLoss.sapo, six_tokens())
    terms = list(zip(RATIOS, ADVANTAGES, [1, 1, 1, 1.05, 1.05, 1.05], strict=True))
    assert loss == approx(sum(-a * 4 / t / (1 + math.exp(-t * (r - 1))) for r, a, t in terms) / 6, rel=1e-5)
    assert gradient == sixths([-a * r / math.cosh(t * (r - 1) / 2) ** 2 for r, a, t in terms])


def two_episodes():
    """The first has two rows and a geometric mean ratio of 0.5; the second has one token."""
    return from_rows(
        [
            row("-s", tokens([0.125], [2.0]), episode=7, part=0),
            row("-s", tokens([1.5], [1.0]), episode=3),
            row("--ss", tokens([2.0, 0.5], [2.0, 2.0]), episode=7, part=1),
        ]
    )


def test_gspo_takes_its_ratio_over_all_the_rows_of_an_episode():
    loss, gradient, _ = evaluate(GRPOLoss.gspo, two_episodes())
    assert loss == approx((-2 * 0.5 - 1.0004) / 2)
    assert gradient == approx([-2 * 0.5 / 3 / 2, 0, -2 * 0.5 / 3 / 2, -2 * 0.5 / 3 / 2])


@pytest.mark.parametrize(
    ("aggregation", "weights"),
    [(None, [1 / 4] * 4), (SequenceMean(), [1 / 6, 1 / 2, 1 / 6, 1 / 6]), (Constant(10), [1 / 20] * 4)],
)
def test_aggregations_count_episodes_and_not_rows(aggregation, weights):
    batch = two_episodes().exclude(("tokens", "old_log_prob"))
    _, gradient, _ = evaluate(lambda policy: GRPOLoss(policy, aggregation=aggregation), batch)
    assert gradient == approx([-a * w for a, w in zip([2, 1, 2, 2], weights, strict=True)])


def test_dr_grpo_divides_by_the_length_limit():
    loss, gradient, _ = evaluate(lambda policy: GRPOLoss.dr_grpo(policy, 10), six_tokens())
    assert loss == approx((-2 * (0.5 + 1.1 + 1.2) + (0.8 + 1.1 + 6)) / 10)
    assert gradient == approx([-0.1, -0.22, 0, 0, 0.11, 0.6])


def test_masked_rows_carry_no_loss_and_are_not_counted():
    batch = two_episodes().exclude(("tokens", "old_log_prob")).set("masked", torch.tensor([False, True, False]))
    assert evaluate(GRPOLoss, batch)[1] == approx([-2 / 3, 0, -2 / 3, -2 / 3])


@pytest.mark.parametrize(
    ("correction", "weights"),
    [
        (Truncated(), [0.25, 1, 3, 0.25, 2, 3]),
        (Truncated(2, 0.5), [0.5, 1, 2, 0.5, 2, 2]),
        (Masked(3, 0.5), [0, 1, 0, 0, 2, 0]),
        (None, [1] * 6),
    ],
)
def test_the_loss_is_weighted_back_to_the_engine_once(correction, weights):
    gaps = [0.25, 1, 4, 0.25, 2, 4]
    batch = six_tokens(engine_log_prob=[math.log(OLD / gap) for gap in gaps])
    _, gradient, metrics = evaluate(lambda policy: GRPOLoss(policy, correction=correction), batch)
    assert gradient == sixths([g * w for g, w in zip([-1, -2.2, 0, 0, 1.1, 6], weights, strict=True)])
    assert metrics["sampling/sampling_logp_difference/mean"].tolist() == approx([abs(math.log(x)) for x in gaps])


def test_entropy_bonus_rewards_only_sampled_tokens():
    batch = six_tokens()
    policy = Given(batch["tokens", "current"], torch.full((1, 8), 3.0))
    bonus = GRPOLoss(policy, entropy_coef=0.1)(batch)["loss_entropy"]
    bonus.backward()
    assert bonus.item() == approx(-0.3)
    assert policy.entropy.grad[0].tolist() == sixths([0, -0.1, -0.1, -0.1, 0, -0.1, -0.1, -0.1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: GRPOLoss(None, ratio="episode"), "token.*sequence"),
        (lambda: GRPOLoss(None, beta=-1), "beta must be"),
        (lambda: GRPOLoss(None, entropy_coef=math.nan), "entropy_coef must be"),
        (lambda: GRPOLoss(None, beta=0.1)(six_tokens()), "ReferenceLogProb"),
        (lambda: Clip(delta=1.1), "delta must be above"),
        (lambda: Clip(-0.1), "epsilon"),
        (lambda: CISPO(0.28), "at least 1"),
        (lambda: SAPO(0), "above 0"),
        (lambda: Masked(0.5), "1 between them"),
        (lambda: Constant(0), "above 0"),
    ],
)
def test_a_wrong_setting_is_explained(make, message):
    with pytest.raises(InputError, match=message):
        make()
