"""Losses that read all the logits, against plain ``transformers`` a row at a time."""

import pytest
import torch
from tabular import total
from tiny import gradient, plain_log_probs, ragged_batch, relative_error, tiny_model, tiny_policy

from rlkit import InputError, Learner, Policy
from rlkit.models import policy as policy_module
from rlkit.objectives import LogitDistillLoss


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
