"""Log-probs and values of a batch's tokens, kept for later passes."""

from __future__ import annotations

import torch
from tensordict import TensorDict

from rlkit.data.batch import EXPERTS
from rlkit.errors import InputError
from rlkit.models import Policy, Reference, ScalarModel, ValueHead
from rlkit.models.forward.passes import score_rows
from rlkit.transforms.transform import Transform


class OldLogProb(Transform):
    """Writes ``old_log_prob`` from the current policy. ``Learner`` does so itself when it updates more than once."""

    in_keys = (("tokens", "id"), ("tokens", "sampled"))
    out_keys = (("tokens", "old_log_prob"),)

    def __init__(self, policy: Policy, token_budget: int | None = None) -> None:
        super().__init__()
        self.policy, self.token_budget = policy, token_budget

    def transform(self, batch: TensorDict) -> TensorDict:
        batch[self.out_keys[0]] = self.policy.log_probs(batch, self.token_budget)
        return batch


class ReferenceLogProb(Transform):
    """Writes ``ref_log_prob`` from a model that is not trained: a ``Reference``, or a teacher's frozen ``Policy``.

    A mixture of experts makes its own choices here: those in the batch are the policy's.
    """

    in_keys = (("tokens", "id"), ("tokens", "sampled"))
    out_keys = (("tokens", "ref_log_prob"),)

    def __init__(self, reference: Reference | Policy, token_budget: int | None = None) -> None:
        super().__init__()
        if isinstance(reference, Policy) and any(weight.requires_grad for weight in reference.parameters()):
            raise InputError(
                "This policy has trainable weights, and a reference that learns along with it makes the KL 0. "
                "Use ReferenceLogProb(Reference(policy)) or, for a teacher, teacher.requires_grad_(False)."
            )
        self.reference, self.token_budget = reference, token_budget

    def transform(self, batch: TensorDict) -> TensorDict:
        batch[self.out_keys[0]] = self.reference.log_probs(batch.exclude(EXPERTS), self.token_budget)
        return batch


class CriticValue(Transform):
    """Writes the critic's value of the state in which each sampled token was drawn.

    Args:
        critic: A head on the policy, or a model of its own.
        policy: Also write its ``old_log_prob``, which several updates on one batch need. A ``ValueHead`` gets both
            from one pass.
        token_budget: As for ``Learner``.
    """

    in_keys = (("tokens", "id"), ("tokens", "sampled"))

    def __init__(
        self, critic: ValueHead | ScalarModel, policy: Policy | None = None, token_budget: int | None = None
    ) -> None:
        super().__init__()
        self.critic, self.policy, self.token_budget = critic, policy, token_budget
        self.out_keys = [("tokens", "value")] + [("tokens", "old_log_prob")] * (policy is not None)

    def transform(self, batch: TensorDict) -> TensorDict:
        fields = score_rows(self._score, batch, self.critic.backbone, self.token_budget, len(self.out_keys))
        for key, field in zip(self.out_keys, fields, strict=True):
            batch[key] = field
        return batch

    def _score(self, part: TensorDict) -> list[torch.Tensor]:
        if self.policy is None:
            return [self.critic.values(part)]
        scores = self.policy(part)
        if isinstance(self.critic, ValueHead):
            return [self.critic.read(scores.states, part["tokens", "sampled"]), scores.log_prob]
        return [self.critic.values(part), scores.log_prob]
