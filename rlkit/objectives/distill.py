"""On-policy distillation."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.errors import InputError
from rlkit.models import Policy, Scores
from rlkit.objectives.online import OnlineObjective, Pass, PerToken


class DistillLoss(OnlineObjective):
    """KL(student || teacher) at each token that the student sampled, estimated from that token. It needs no reward.

    Reads the teacher's log-probs from ``("tokens", "ref_log_prob")``: apply ``ReferenceLogProb(teacher)`` first.
    ``settings`` are those of ``OnlineObjective``, but for ``beta``.
    """

    def __init__(self, student: Policy, **settings: Any) -> None:
        super().__init__(student, beta=1.0, **settings)


class LogitDistillLoss(OnlineObjective):
    """The KL between the student's and the teacher's next-token distributions, before each token that was sampled.

    It has less noise than ``DistillLoss``, and costs more products with each model's head. The teacher runs within
    each pass. Both distributions use the sampling temperature, and neither uses top-p or top-k.

    Args:
        student: What is trained.
        teacher: A frozen policy that reads the same token ids.
        top_k: Compare only the teacher's likeliest tokens, with all the others as one; 0 is the whole vocabulary.
        reverse: KL(student || teacher) if true, else KL(teacher || student).
        settings: Those of ``OnlineObjective``.
    """

    splits_episodes = True

    def __init__(
        self, student: Policy, teacher: Policy, *, top_k: int = 0, reverse: bool = True, **settings: Any
    ) -> None:
        # No term depends on which token was drawn, so there is nothing for a token's importance weight to correct.
        super().__init__(student, correction=None, **settings)
        if top_k < 0:
            raise InputError(f"top_k must be 0 (the whole vocabulary) or more, not {top_k}.")
        if any(weight.requires_grad for weight in teacher.parameters()):
            raise InputError("The teacher has trainable weights. Load it with rlkit.models.load_frozen.")
        self.top_k, self.reverse = top_k, reverse
        self._teacher = (teacher,)  # Not a submodule, which would be saved and sharded with the student.

    def terms(self, run: Pass) -> tuple[PerToken, PerToken]:
        assert run.scores.from_logits is not None
        return {"loss_distill": run.scores.from_logits}, {"kl": run.scores.from_logits}

    def before_updates(self, batch: TensorDict, token_budget: int | None) -> TensorDict:
        return batch

    def _score(self, batch: TensorDict, **options: Any) -> Scores:
        (teacher,) = self._teacher
        with torch.no_grad():
            target = teacher.logits(batch, teacher.backbone.read(batch))
        return super()._score(batch, from_logits=lambda own, tokens: self._divergence(own, target(tokens).to(own)))

    def _divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        """``[S, V] -> [S]``. Embeddings are often padded past the tokenizer, by each model to a size of its own."""
        width = min(student.shape[1], teacher.shape[1])
        p, q = student[:, :width].log_softmax(1), teacher[:, :width].log_softmax(1)
        if 0 < self.top_k < width:
            top = q.topk(self.top_k).indices
            p, q = (torch.cat([x.gather(1, top), x.scatter(1, top, -1e30).logsumexp(1, True)], 1) for x in (p, q))
        p, q = (p, q) if self.reverse else (q, p)
        return (p.exp() * (p - q)).sum(1)
