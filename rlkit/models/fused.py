"""Gives a twin's modules the faster forms in ``operations``."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from rlkit.models import operations
from rlkit.models.stock import is_like, is_rms_norm, is_swiglu, with_fast_rotary


def fuse(module: Any, dtype: torch.dtype, accumulating: bool) -> None:
    """Give a twin's module its fast ``forward``, if it has one. The arguments are a ``Backbone``'s attributes."""
    # Weights are looked up at each call, because FSDP swaps them around the forward pass.
    weights, children = module._parameters, module._modules
    if is_like(module, nn.Linear) and dtype == torch.float32 and "weight" in weights:
        module.forward = lambda x: operations.linear(x, weights["weight"], weights["bias"])
    elif is_rms_norm(module):
        epsilon = module.variance_epsilon
        module.forward = lambda x: operations.RMSNorm.apply(
            x, weights["weight"], epsilon, dtype, "_feeds_a_block" in vars(module)
        )
    elif isinstance(module, GradientCheckpointingLayer):
        for child in module.children():  # Not the norms within them, whose outputs some models clip in place.
            vars(child)["_feeds_a_block"] = True
    elif is_swiglu(module):
        gate, up, down = (children[name] for name in ("gate_proj", "up_proj", "down_proj"))
        if type(down) is nn.Linear and down.bias is None and not (down._forward_hooks or down._forward_pre_hooks):
            module.forward = lambda x: operations.SwiGLU.apply(gate(x), up(x), down.weight)
        else:
            module.forward = lambda x: down(operations.SwiGLU.apply(gate(x), up(x), None))
    elif forward := with_fast_rotary(module):
        module.forward = forward
    elif accumulating and _is_plain_table(module) and operations.can_add_in_place(module.weight):
        module.forward = lambda ids: operations.Embedding.apply(ids, weights["weight"], module.padding_idx)
    elif adapter := _sole_adapter(module):
        parts = module.base_layer, module.lora_A[adapter], module.lora_B[adapter]._parameters, module.scaling[adapter]
        module.forward = lambda x: _adapted(x, *parts)
    elif type(module).__name__.endswith("RotaryEmbedding") and dtype != torch.float32:
        # Its tables take the format of its first argument. In fp32, they would promote queries and keys.
        tables = module.forward
        module.forward = lambda x, *args, **kwargs: tables(x.detach().to(dtype), *args, **kwargs)


def _is_plain_table(module: Any) -> bool:
    if not is_like(module, nn.Embedding) or "weight" not in module._parameters:
        return False
    # On a GPU, index_add_ adds in no fixed order.
    return module.weight.is_cpu and not (module.max_norm or module.scale_grad_by_freq or module.sparse)


def _sole_adapter(module: Any) -> str | None:
    """The name of the one plain LoRA adapter that is active, if ``module`` is peft's linear layer."""
    if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return None
    active = [name for name in module.active_adapters if name in module.lora_A]
    plain = not (module.disable_adapters or module.merged or module.lora_variant)
    return active[0] if plain and len(active) == 1 else None


def _adapted(x: Tensor, base: nn.Module, down: nn.Module, up: dict[str, Tensor], scale: float) -> Tensor:
    """peft's own form copies the input to fp32, and passes over the output three more times."""
    rows = x.flatten(0, -2)
    out = base(rows)
    return out.addmm_(down(rows).to(out.dtype), up["weight"].T.to(out.dtype), alpha=scale).unflatten(0, x.shape[:-1])
