"""Policies that are not trained: the one that training began from, and a teacher."""

from __future__ import annotations

import os

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from rlkit.errors import InputError
from rlkit.models import sharding
from rlkit.models.loading import load_model, load_tokenizer
from rlkit.models.policy import Policy
from rlkit.models.twin import twin, without_checkpointing


class Reference:
    """The policy, frozen as it is now.

    Only the trainable weights are copied. Under LoRA that is the adapter, so there is no second model, and an
    adapter that training began from belongs to the reference.
    """

    def __init__(self, policy: Policy) -> None:
        trained = {name: weight for name, weight in policy.causal_lm.named_parameters() if weight.requires_grad}
        self._weights: dict[str, Tensor] = {
            name: nn.Parameter(w.detach().clone(), False) for name, w in trained.items()
        }
        self._policy = self._trained = policy
        if sharding.is_sharded(policy.backbone):
            return
        copies = {id(weight): self._weights[name] for name, weight in trained.items()}
        model = twin(policy.causal_lm, without_checkpointing)
        for module in model.modules():
            module._parameters = {name: copies.get(id(weight), weight) for name, weight in module._parameters.items()}
        self._policy = Policy(model, dtype=policy.dtype)

    def log_probs(self, batch: TensorDict, token_budget: int | None = None) -> Tensor:
        """``[N, T]`` on the batch's device, at each row's temperature; 0 where a token was not sampled."""
        if not sharding.is_sharded(self._trained.backbone):
            return self._policy.log_probs(batch, token_budget)
        self._policy = self._trained  # A twin from before the sharding holds the whole model.
        with sharding.swapped(self._policy.causal_lm, self._weights):
            return self._policy.log_probs(batch, token_budget)

    def state_dict(self) -> dict[str, Tensor]:
        return {name: weight.detach() for name, weight in self._weights.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        if {name: w.shape for name, w in state.items()} != {name: w.shape for name, w in self._weights.items()}:
            raise InputError("The saved reference is that of another model.")
        for name, weight in self._weights.items():
            weight.copy_(sharding.placed_like(state[name], weight))


def load_frozen(name: str | os.PathLike[str], device: torch.device, dtype: torch.dtype) -> Policy:
    """A policy that only scores, such as a teacher. Its weights are stored in ``dtype``, and not in fp32."""
    model = load_model(AutoModelForCausalLM, name, device, dtype).requires_grad_(False)
    for weight in model.parameters():  # Not model.to, which would also round the RoPE frequencies.
        weight.data = weight.data.to(dtype)
    return Policy(model, load_tokenizer(name), dtype)
