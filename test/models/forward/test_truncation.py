"""Under top-p and top-k, the learner scores the distribution that was sampled."""

import pytest
import torch
from tiny import VOCABULARY, gradient, plain_log_probs, ragged_batch, relative_error, tiny_model, tiny_policy
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rlkit import Collector, GroupAdvantage, GRPOLoss, Learner, LocalEngine, Policy, Reference, SFTLoss, Tasks
from rlkit.data import cat, from_rows, load_batch, save_batch
from rlkit.models.forward import head

CUTS = [{"top_p": 0.8}, {"top_k": 5}, {"top_p": 0.6, "top_k": 20}, {"top_k": 10**6}]


def warped(log_probs, top_p=1.0, top_k=None):
    log_probs = TopKLogitsWarper(top_k)(None, log_probs) if top_k else log_probs
    return (TopPLogitsWarper(top_p)(None, log_probs) if top_p < 1 else log_probs).log_softmax(-1)


def every_next_token(cut, tokens):
    rows = [{"id": [4, 5, token], "sampled": [False, False, True]} for token in tokens]
    return from_rows([{"tokens": row, "temperature": 0.7, "sampling": cut} for row in rows])


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("kind", ["llama", "gemma2", "own logits"])
def test_a_constant_advantage_has_no_expected_gradient(kind, cut, device):
    model = tiny_model("llama" if kind == "own logits" else kind).to(device)
    if kind == "own logits":
        model.register_forward_hook(lambda _, __, output: setattr(output, "logits", output.logits * 1.5))
    expected = warped(plain_log_probs(model, [4, 5], 0.7)[-1:], **cut)[0]
    kept = expected.isfinite().nonzero()[:, 0]
    scores = Policy(model)(every_next_token(cut, kept.tolist()))
    got, chances = scores.log_prob[:, 2], expected[kept].exp()
    torch.testing.assert_close(got, expected[kept], atol=1e-4, rtol=0)
    torch.testing.assert_close(scores.entropy[0, 2], -chances @ expected[kept], atol=1e-4, rtol=0)
    reward = torch.linspace(0, 1, len(kept), device=device)
    constant, real = (
        torch.cat([g.flatten() for g in torch.autograd.grad(got @ x, [*model.parameters()], retain_graph=True)])
        for x in (chances.detach(), chances.detach() * reward)
    )
    assert constant.norm() < 1e-3 * real.norm()
    assert relative_error(real, gradient(model, chances @ reward)) < 1e-3


def test_a_token_that_the_cut_would_drop_now_has_a_finite_score():
    scores = tiny_policy().log_probs(every_next_token({"top_k": 1}, range(VOCABULARY)))[:, 2]
    assert scores.isfinite().all()
    assert scores.max() == pytest.approx(0, abs=1e-5)


def test_slices_of_the_vocabulary_and_turns_of_the_states_change_nothing(monkeypatch):
    policy, batch = Policy(tiny_model(vocab_size=1400)), ragged_batch(groups=2)
    batch["sampling", "top_k"] = torch.where(batch["group"] == 0, 3.0, torch.nan)
    results = []
    for _ in range(2):
        scores = policy(batch)
        results.append((scores.log_prob, scores.entropy, gradient(policy, (scores.log_prob + scores.entropy).sum())))
        monkeypatch.setitem(head._LOGITS_AT_ONCE, "cpu", 1)
        monkeypatch.setattr(head, "_LOGITS_KEPT", 7 * 1400)
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)
    uncut = policy.log_probs(batch.exclude("sampling"))
    torch.testing.assert_close(results[0][0][batch["group"] == 1], uncut[batch["group"] == 1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("cut", CUTS[:3])
def test_a_collected_batch_has_ratio_one_and_no_kl_also_after_saving(cut, tmp_path):
    policy = tiny_policy()
    tasks = Tasks([{"prompt": "a"}], rewards=[lambda completions, **_: list(map(len, completions))])
    save_batch(next(Collector(tasks, LocalEngine(policy), 2, max_completion_length=6, **cut)), tmp_path / "batch")
    uncut = next(Collector(tasks, LocalEngine(policy), 1, max_completion_length=6))
    batch = cat([load_batch(tmp_path / "batch"), uncut])
    for scorer in (policy, Reference(policy)):
        torch.testing.assert_close(scorer.log_probs(batch), batch["tokens", "engine_log_prob"], atol=1e-4, rtol=0)
    metrics = Learner(GRPOLoss(policy)).step(GroupAdvantage()(load_batch(tmp_path / "batch")))
    assert metrics["sampling/sampling_logp_difference/max"] < 1e-4


def test_supervised_learning_on_cut_samples_uses_the_whole_vocabulary():
    loss, batch = SFTLoss(tiny_policy()), every_next_token({"top_k": 2}, [7, 8])
    assert loss(batch)["loss_objective"] == loss(batch.exclude("sampling"))["loss_objective"]
