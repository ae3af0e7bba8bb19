"""Losses that read all the logits, against plain ``transformers`` a row at a time."""

import pytest
import torch
from tabular import total
from tiny import VOCABULARY, gradient, plain_log_probs, ragged_batch, relative_error, tiny_model, tiny_policy

from rlkit import Collector, GroupAdvantage, GRPOLoss, InputError, Learner, LocalEngine, Policy, Tasks
from rlkit.models import policy as policy_module
from rlkit.objectives import LogitDistillLoss, Masked, ScoreCenteringLoss, Truncated


def distributions(model, batch):
    """``[sampled tokens, V]``: the probabilities that each was drawn from."""
    rows = zip(batch["tokens", "id"], batch["tokens", "sampled"], batch["length"], batch["temperature"], strict=True)
    return torch.cat([plain_log_probs(model, ids[:n], float(t))[:-1][own[1:n]] for ids, own, n, t in rows]).exp()


@pytest.mark.parametrize(
    ("kind", "top_k", "reverse"), [("llama", 0, True), ("gemma2", 0, False), ("llama", 5, True), ("mamba", 5, False)]
)
def test_distillation_has_the_gradient_of_the_kl(kind, top_k, reverse, monkeypatch):
    monkeypatch.setattr(policy_module, "_LOGITS_AT_ONCE", 5000)
    student, teacher, batch = tiny_policy(kind), tiny_policy(seed=1).requires_grad_(False), ragged_batch(groups=2)
    p, q = distributions(student.model, batch).double(), distributions(teacher.model, batch).double()
    if top_k:
        p, q = (x.gather(1, q.argsort(1, descending=True)[:, :top_k]) for x in (p, q))
        p, q = (torch.cat([x, 1 - x.sum(1, keepdim=True)], 1) for x in (p, q))
    expected = (p * (p / q).log() if reverse else q * (q / p).log()).sum(1).mean()
    loss = LogitDistillLoss(student, teacher, top_k=top_k, reverse=reverse)
    assert total(loss(batch)).item() == pytest.approx(expected.item(), rel=1e-4)
    wanted, seen = gradient(student, expected), []
    learner = Learner(loss, token_budget=25, max_grad_norm=None)
    learner.optimizer.register_step_pre_hook(lambda *_: seen.append(gradient(student)))
    assert learner.step(batch)["kl"] == pytest.approx(expected.item(), rel=1e-4)
    assert relative_error(seen[0], wanted) < 1e-4
    assert len(list(loss.parameters())) == len(list(student.parameters()))


def test_a_bfloat16_student_nears_a_teacher_with_a_larger_embedding():
    student, batch = Policy(tiny_model(), dtype="bfloat16"), ragged_batch()
    teacher = tiny_policy(seed=1, vocab_size=student.backbone.vocabulary + 8).requires_grad_(False)
    learner = Learner(LogitDistillLoss(student, teacher), 0.01)
    losses = [learner.step(batch)["kl"] for _ in range(10)]
    assert losses[-1] < losses[0] / 2


def test_a_teacher_that_learns_is_refused():
    with pytest.raises(InputError, match="trainable"):
        LogitDistillLoss(tiny_policy(), tiny_policy(seed=1))


@pytest.mark.parametrize("count", [VOCABULARY, 6])
@pytest.mark.parametrize(
    ("kind", "correction"), [("llama", None), ("llama", Truncated(1.05)), ("llama", Masked(2.0, 0.01)), ("mamba", None)]
)
def test_score_centering_has_no_expected_gradient_for_equal_advantages(kind, count, correction):
    policy, stale = tiny_policy(kind), tiny_policy(kind, seed=1)
    settings = {"num_generations": 2, "max_completion_length": 1, "temperature": 0.7, "top_log_probs": count}
    drawn = next(Collector(Tasks(["a"]), LocalEngine(stale), 1, **settings))
    p, q = (distributions(x.model, drawn[:1])[0].detach() for x in (policy, stale))
    top = drawn["tokens", "engine_top_id"][0, -1].long()
    torch.testing.assert_close(drawn["tokens", "engine_top_log_prob"][0, -1].exp(), q.topk(count).values)
    if count < VOCABULARY:  # An engine whose tail is as the method models it.
        q = (p * (1 - q[top].sum()) / (1 - p[top].sum())).index_put((top,), q[top])
    # Each token once, weighted by the chance that the engine draws it: the exact expectation.
    batch = drawn.select("tokens", "length", "temperature")[[0] * VOCABULARY].clone().set("loss_weight", q)
    batch["tokens", "id"][:, -1], batch["tokens", "engine_log_prob"][:, -1] = torch.arange(VOCABULARY), q.log()
    batch["tokens", "advantage"] = batch["tokens", "sampled"].float()
    drift, centred = (
        gradient(policy, total(loss(policy, correction=correction)(batch))) for loss in (GRPOLoss, ScoreCenteringLoss)
    )
    assert centred.norm() < 1e-3 * drift.norm()


@pytest.mark.parametrize("cut", [{}, {"top_k": 5}])
def test_on_policy_score_centering_is_reinforce(cut):
    policy = tiny_policy()
    tasks = Tasks(["a", "b"], lambda completion_ids: [ids[0] for ids in completion_ids])
    collector = Collector(tasks, LocalEngine(policy), 2, max_completion_length=4, top_log_probs=8, **cut)
    batch = GroupAdvantage()(next(collector))
    got, expected = (gradient(policy, total(loss(policy)(batch))) for loss in (ScoreCenteringLoss, GRPOLoss))
    assert relative_error(got, expected) < 1e-3
