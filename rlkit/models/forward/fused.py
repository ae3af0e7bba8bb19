"""Gives a view's modules faster forms, for the learner and for the local engine. Apply it to parents first."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ReLUSquaredActivation
from transformers.modeling_layers import GradientCheckpointingLayer

from rlkit.models.forward import experts, kernels, operations
from rlkit.models.forward.recurrence import with_recurrence
from rlkit.models.forward.sparse_attention import with_paths
from rlkit.models.forward.stock import GatedNorm, Norm, gate_activation, is_like, rms_norm, with_fast_rotary


def fuse(module: Any, dtype: torch.dtype, *, accumulating: bool = False, decoding: bool = False) -> None:
    """Give a twin's module its fast ``forward``, if it has one.

    Args:
        module: Its weights are looked up at each call, because FSDP and an engine's updates replace them.
        dtype: The format of matrix products.
        accumulating: See ``Backbone.accumulating``.
        decoding: For an engine: no autograd, few rows, and linear layers' weights from ``kernels.pack``.
    """
    weights, children = module._parameters, module._modules
    if _is_plain_linear(module) and (decoding or dtype == torch.float32):
        module.forward = lambda x: operations.linear(x, weights["weight"], weights["bias"])
    elif norm := rms_norm(module):
        module.forward = _norm(module, norm, dtype, decoding) if isinstance(norm, Norm) else _gated_norm(module, norm)
    elif isinstance(module, GradientCheckpointingLayer):
        for child in module.children():  # Not the norms within them, whose outputs some models clip in place.
            vars(child)["_feeds_a_block"] = True
    elif activation := gate_activation(module):
        module.forward = _gated(children["gate_proj"], children["up_proj"], children["down_proj"], activation, decoding)
    elif is_like(module, ReLUSquaredActivation) and not decoding:
        module.forward = operations.SquaredReLU.apply
    elif experts.is_experts(module):
        module.forward = functools.partial(experts.forward, module, dtype, accumulating)
    elif experts.is_llama4_block(module):
        module.forward = experts.llama4_forward(module)
    elif forward := with_recurrence(module) or with_paths(module) or with_fast_rotary(module):
        module.forward = forward
    elif accumulating and _is_plain_table(module) and operations.can_add_in_place(weights.get("weight")):
        module.__class__ = _on_table(module.__class__)
    elif type(module).__name__.endswith("RotaryEmbedding") and dtype != torch.float32 and not decoding:
        # Its tables take the format of its first argument. In fp32, they would promote queries and keys.
        tables = module.forward
        module.forward = lambda x, *args, **kwargs: tables(x.detach().to(dtype), *args, **kwargs)


def _norm(module: Any, norm: Norm, dtype: torch.dtype, decoding: bool) -> Callable[[Tensor], Tensor]:
    weights, (epsilon, offset) = module._parameters, norm
    has_weight = weights.get("weight") is not None

    def gain(x: Tensor) -> Tensor:
        if not has_weight:
            return x.new_ones(x.shape[-1], dtype=torch.float32)
        return weights["weight"].float() + offset if offset else weights["weight"]

    def decode(x: Tensor) -> Tensor:
        if not has_weight or (weight := gain(x)).dtype == x.dtype:
            return torch.rms_norm(x, x.shape[-1:], weight if has_weight else None, epsilon)
        return torch.rms_norm(x.float(), x.shape[-1:], weight.float(), epsilon).to(x.dtype)

    if decoding:
        return decode
    # One without a weight may stand in a part that is kept in float32.
    return lambda x: operations.RMSNorm.apply(
        x, gain(x), epsilon, dtype if has_weight else x.dtype, "_feeds_a_block" in vars(module)
    )


def _gated_norm(module: Any, norm: GatedNorm) -> Callable[..., Tensor]:
    def forward(hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
        if gate is None:
            return type(module).forward(module, hidden_states)
        parts = (x.unflatten(-1, (norm.groups, -1)) for x in (hidden_states, gate, module.weight))
        return operations.GatedRMSNorm.apply(*parts, norm.epsilon, norm.gate_first).flatten(-2)

    return forward


def _gated(gate: Any, up: Any, down: Any, activation: str, decoding: bool) -> Callable[[Tensor], Tensor]:
    if decoding and activation == "silu" and _is_plain_linear(gate) and _is_plain_linear(up):
        a, b = gate._parameters, up._parameters
        return lambda x: down.forward(kernels.gated_linear(x, a["weight"], a["bias"], b["weight"], b["bias"]))
    if decoding:
        return lambda x: down.forward(operations.activate(gate.forward(x), activation).mul_(up.forward(x)))
    if _is_plain_linear(down) and down.bias is None and not (down._forward_hooks or down._forward_pre_hooks):
        return lambda x: operations.SwiGLU.apply(gate(x), up(x), down.weight, activation)
    return lambda x: down(operations.SwiGLU.apply(gate(x), up(x), None, activation))


class _Table(nn.Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        return operations.Embedding.apply(ids, self._parameters["weight"], self.padding_idx)


@functools.cache
def _on_table(kind: type) -> type:
    """``kind``, with ``_Table`` in the place of ``nn.Embedding``. A subclass still scales its rows."""
    return _Table if kind is nn.Embedding else type(kind.__name__, (kind, _Table), {})


def _is_plain_linear(module: Any) -> bool:
    return "weight" in module._parameters and is_like(module, nn.Linear)


def _is_plain_table(module: Any) -> bool:
    own = isinstance(module, nn.Embedding) and "forward" not in vars(module)
    if not own or "weight" not in module._parameters or module._parameters.changes:
        return False
    # On a GPU, index_add_ adds in no fixed order.
    return module._parameters.get("weight").is_cpu and not (
        module.max_norm or module.scale_grad_by_freq or module.sparse
    )
