"""Log-probs of a batch's tokens, kept for later passes."""

from __future__ import annotations

from tensordict import TensorDict

from rlkit.models import Policy, Reference
from rlkit.transforms.transform import Transform


class OldLogProb(Transform):
    """Scores the batch under the policy as it is now. ``Learner`` does so itself when it updates more than once."""

    in_keys = (("tokens", "id"), ("tokens", "sampled"))
    out_keys = (("tokens", "old_log_prob"),)

    def __init__(self, policy: Policy, token_budget: int | None = None) -> None:
        super().__init__()
        self.policy, self.token_budget = policy, token_budget

    def transform(self, batch: TensorDict) -> TensorDict:
        batch[self.out_keys[0]] = self.policy.log_probs(batch, self.token_budget)
        return batch


class ReferenceLogProb(Transform):
    """Scores the batch under a model that is not trained: a ``Reference``, or a teacher's ``Policy``."""

    in_keys = (("tokens", "id"), ("tokens", "sampled"))
    out_keys = (("tokens", "ref_log_prob"),)

    def __init__(self, reference: Reference | Policy, token_budget: int | None = None) -> None:
        super().__init__()
        self.reference, self.token_budget = reference, token_budget

    def transform(self, batch: TensorDict) -> TensorDict:
        batch[self.out_keys[0]] = self.reference.log_probs(batch, self.token_budget)
        return batch
