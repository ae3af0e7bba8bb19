"""The engine's own copy of a policy, laid out for decoding."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from rlkit.engines.packed import Joined, speed_up
from rlkit.models import Policy, kernels
from rlkit.models.attention import IMPLEMENTATION
from rlkit.models.lora import without_adapter_layers
from rlkit.models.stock import is_like
from rlkit.models.twin import twin, without_checkpointing


class Snapshot:
    """A twin of the policy's model, without adapter layers, that holds weights of its own.

    Args:
        policy: Gives the structure. Weights come from ``load``.
        fast: Run rlkit's attention, wholly in the policy's dtype, with packed weights. Otherwise it is the stock
            model, for use under autocast.
    """

    def __init__(self, policy: Policy, fast: bool) -> None:
        self.fast, self.dtype, self.device = fast, policy.dtype, policy.device
        settings = {"_attn_implementation_internal": IMPLEMENTATION} if fast else {}
        self.model = twin(without_adapter_layers(policy.causal_lm), without_checkpointing, **settings)
        self.model.generation_config = GenerationConfig()
        self.head = policy.head and dataclasses.replace(policy.head, linear=self.model.get_output_embeddings())
        self._joined = [joined for module in self.model.modules() if fast and (joined := Joined.of(module))]
        apart = {layer for joined in self._joined for layer in joined.layers}
        names = {id(weight): name for name, weight in self.model.named_parameters()}
        self._users: dict[str, list[tuple[dict[str, Any], str, bool]]] = {name: [] for name in names.values()}
        for module in self.model.modules():
            shared, module._parameters = module._parameters, dict.fromkeys(module._parameters)
            # Hooks belong to the learner's modules: FSDP's, for one, would gather the learner's weights.
            module._forward_hooks, module._forward_pre_hooks = OrderedDict(), OrderedDict()
            for key, weight in shared.items():
                if weight is not None:
                    packed = fast and key == "weight" and is_like(module, nn.Linear) and module not in apart
                    self._users[names[id(weight)]].append((module._parameters, key, packed))
        if fast:
            for module in self.model.modules():
                speed_up(module)
            for joined in self._joined:
                joined.install()

    @torch.no_grad()
    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """On a GPU, in place: CUDA graphs hold the addresses."""
        for name, weight in weights:
            dtype = self.dtype if self.fast else weight.dtype
            for store, key, packed in self._users[name]:
                if store[key] is not None and not store[key].is_mkldnn:
                    store[key].copy_(weight)
                else:
                    store[key] = kernels.pack(weight, dtype) if packed else weight.to(dtype, copy=True)
        for joined in self._joined:
            joined.pack()

    def clear(self) -> None:
        for users in self._users.values():
            for store, key, _ in users:
                store[key] = None
        for joined in self._joined:
            joined.weight = None

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.head is not None
        return self.head.finish(self.head.linear(hidden))
