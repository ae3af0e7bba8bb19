"""A critic that shares the policy's forward pass."""

from __future__ import annotations

from tensordict import TensorDict
from torch import Tensor, nn

from rlkit.errors import InputError
from rlkit.models.forward.backbone import States
from rlkit.models.policy import Policy
from rlkit.models.scalar import values_before


class ValueHead(nn.Module):
    """A linear layer on the policy's last hidden state, starting at 0. The value loss also trains the policy.

    The layer is this module's only weight, and is not part of the policy's export.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        if policy.head is None:
            raise InputError(
                f"{type(policy.causal_lm).__name__} computes its logits in its own way, so it takes no value head. "
                "Use a separate critic: a ScalarModel, or --critic_model."
            )
        self.backbone = policy.backbone
        self.head = nn.Linear(policy.head.linear.in_features, 1, device=policy.device)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)

    def values(self, batch: TensorDict) -> Tensor:
        """As ``ScalarModel.values``."""
        return self.read(self.backbone.read(batch, replay=True), batch["tokens", "sampled"])

    def read(self, states: States, sampled: Tensor) -> Tensor:
        """The same, from a pass that the policy has already made."""
        return values_before(self.head, states, sampled)
