"""The engine's own copy of a policy, laid out for decoding."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import GenerationConfig

from rlkit.engines.local.joined import Joined
from rlkit.models import Policy
from rlkit.models.forward import experts, kernels
from rlkit.models.forward.attention import IMPLEMENTATION
from rlkit.models.forward.fused import fuse
from rlkit.models.forward.probe import body_of
from rlkit.models.forward.routing import Recorder, is_router
from rlkit.models.forward.stock import is_like
from rlkit.models.multimodal import modules_of, tower_weights
from rlkit.models.weights.adapter_layers import AdaptedLinear
from rlkit.models.weights.view import Weights, places


class Snapshot:
    """A twin of the policy's model that holds the policy's weights as they were at ``load``, in its dtype.

    Frozen weights are the policy's own tensors, unless they are packed. An adapter is merged only into packed float32
    weights, where that is exact and costs no memory.

    Args:
        policy: The model.
        fast: Run rlkit's attention and operations. Otherwise it is the stock model, for use under autocast.
        packs: Copy linear layers' weights into the layout that suits a CPU's products with few rows.
    """

    def __init__(self, policy: Policy, fast: bool, packs: bool) -> None:
        self.fast, self.dtype, self.device, self.head = fast, policy.dtype, policy.device, policy.head
        self._weights = Weights(policy.causal_lm, policy.dtype)
        self._merges = packs and policy.dtype == torch.float32
        settings: dict[str, Any] = {"_attn_implementation_internal": IMPLEMENTATION} if fast else {}
        self.model = self._weights.view(merge=self._merges, checkpointing=False, **settings)
        self.model.generation_config = GenerationConfig()
        self.tower = self._live_tower = policy.backbone.tower
        for name in modules_of(policy.causal_lm, tower_weights(policy.causal_lm)) if fast else ():
            self.model.set_submodule(name, self._weights.view(nn.Module()))  # ``tower`` does their work.
        self._users = places(self.model)
        modules = list(self.model.modules())
        for module in modules:
            # Hooks belong to the learner's modules: FSDP's, for one, would gather the learner's weights.
            module._forward_hooks, module._forward_pre_hooks = OrderedDict(), OrderedDict()
            module._output_capturing_hooks_installed = False  # Or transformers would miss its own among them.
            if module._parameters.is_quantised and not packs:  # It goes on expanding the policy's weight.
                self._users = {name: users for name, users in self._users.items() if users[0][0] is not module}
                continue
            if module._parameters.is_quantised:
                vars(module).pop("forward", None)
            module._parameters = {key: None if x is None else torch.empty(0) for key, x in module._parameters.items()}
        self._joined = [joined for module in modules if packs and (joined := Joined.of(module))]
        small = {layer for module in modules if isinstance(module, AdaptedLinear) for layer in (module.down, module.up)}
        apart = small | {base for joined in self._joined for base in joined.bases}
        apart |= {part for module in modules if is_router(module) for part in module.modules()}  # It may read them.
        self._packed = {module for module in modules if packs and is_like(module, nn.Linear)} - apart
        self.recorder: Recorder | None = None
        self._copied: set[str] = set()
        for module in modules if fast else ():
            fuse(module, self.dtype, decoding=True)
        for joined in self._joined:
            joined.install()
        self.body: Any = body_of(self.model) if fast else None
        self._packed_experts = {module for module in modules if packs and experts.is_grouped(module)}

    @torch.no_grad()
    def load(self) -> None:
        """Copies are renewed in place, and frozen weights stay where they are: CUDA graphs hold the addresses."""
        self.tower = self._live_tower.snapshot() if self.fast else self._live_tower
        for name, ((source, source_key), *_) in places(self._weights.view(merge=self._merges)).items():
            if name not in self._users:
                continue
            own, value = source._parameters.get(source_key), source._parameters.pair(source_key)[1]
            value = value.to(self.dtype) if self.fast and value.ndim > 1 else value
            is_own = not isinstance(own, DTensor) and value.data_ptr() == own.data_ptr()
            for module, key in self._users[name]:
                store = module._parameters
                if key == "weight" and module in self._packed:
                    store[key] = kernels.pack(value, self.dtype)
                elif key in experts.MATRICES and module in self._packed_experts:
                    store[key] = experts.pack(module, value)
                elif is_own and not own.requires_grad:
                    store[key] = value
                elif name in self._copied and store[key] is not None:
                    store[key].copy_(value)
                else:
                    store[key] = value = value.clone() if is_own else value
                    is_own = False
            self._copied.add(name)
        for joined in self._joined:
            joined.pack()

    def clear(self) -> None:
        self.tower = self._live_tower
        for users in self._users.values():
            for module, key in users:
                module._parameters[key] = None
        for joined in self._joined:
            joined.weight = None
        self._copied.clear()

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.head is not None
        weights: Any = self.model.get_output_embeddings()._parameters
        return self.head.finish(kernels.wide_linear(hidden, weights["weight"], weights["bias"]))
