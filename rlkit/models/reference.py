"""Policies that are not trained: the one that training began from, and a teacher."""

from __future__ import annotations

import os
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from rlkit.distributed import sharding
from rlkit.models.loading import load_model, load_tokenizer
from rlkit.models.policy import Policy
from rlkit.models.processors import with_processor
from rlkit.models.saved_names import present_names
from rlkit.models.weights.twin import twin_with


class Reference:
    """The reference model for a KL penalty: a frozen copy of the policy as it is now.

    Only the trainable weights are copied, in its dtype. Under LoRA that is the adapter, so there is no second
    model, and an adapter that training began from belongs to the reference.
    """

    def __init__(self, policy: Policy) -> None:
        trained = {name: weight for name, weight in policy.causal_lm.named_parameters() if weight.requires_grad}
        self._trained = policy
        self._weights: dict[str, Tensor] = {
            name: nn.Parameter(self._frozen(name, weight), False) for name, weight in trained.items()
        }
        self._policy = policy
        if sharding.is_sharded(policy.backbone):
            return
        model = twin_with(policy.causal_lm, {weight: self._weights[name] for name, weight in trained.items()})
        self._policy = Policy(model, policy.processor, policy.dtype)
        if not policy.backbone.tower.is_trained:  # Its cache has the pictures already.
            self._policy.backbone.tower = policy.backbone.tower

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
        for name, old in present_names(state, self._weights, "reference").items():
            weight = self._weights[name]
            weight.copy_(self._frozen(name, sharding.placed_like(state[old], weight)))

    def _frozen(self, name: str, weight: Tensor) -> Tensor:
        """A copy, rounded as the policy's weight is. Shards are rounded once they are in the policy's place."""
        if isinstance(weight, DTensor):
            return weight.detach().clone()
        weights = self._trained.weights
        return weights.value(weight.detach(), name.replace("_orig_mod.", ""), changed=True).clone()


def load_frozen(name: str | os.PathLike[str], device: torch.device, dtype: torch.dtype, **options: Any) -> Policy:
    """A policy that only scores, such as a teacher. Its weights are stored in ``dtype``, and not in fp32.

    ``options`` are ``max_pixels``, ``processor_kwargs``, and those of the ``from_pretrained`` of ``transformers``.
    """
    settings = options.pop("max_pixels", None), options.pop("processor_kwargs", None)
    model = load_model(AutoModelForCausalLM, name, device, dtype, frozen=True, **options).requires_grad_(False)
    return Policy(model, with_processor(load_tokenizer(name, **options), model, name, *settings, **options), dtype)
