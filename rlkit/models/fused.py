"""Faster and smaller forms of a few stock operations, for a twin's modules.

A module is replaced only if its ``forward`` is the very code of Llama's, which most architectures copy.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from rlkit.models import kernels


def is_like(module: nn.Module, stock: type[nn.Module]) -> bool:
    """Whether calling ``module`` runs the same code as the ``forward`` of ``stock``."""
    return "forward" not in vars(module) and _code(type(module)) == _code(stock)


def _code(kind: type[nn.Module]) -> object:
    code = getattr(kind.forward, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)


def is_swiglu(module: nn.Module) -> bool:
    """Whether ``module`` computes ``down_proj(silu(gate_proj(x)) * up_proj(x))``."""
    return is_like(module, LlamaMLP) and type(module.act_fn).__name__ in ("SiLU", "SiLUActivation")


def fuse(module: Any, dtype: torch.dtype) -> None:
    """Give a twin's module its fast ``forward``, if it has one. ``dtype`` is that of matrix products."""
    # Weights are looked up at each call, because FSDP swaps them around the forward pass.
    weights, children = module._parameters, module._modules
    if is_like(module, nn.Linear) and dtype == torch.float32 and "weight" in weights:
        module.forward = lambda x: _linear(x, weights["weight"], weights["bias"])
    elif is_like(module, LlamaRMSNorm) and "weight" in weights:
        epsilon = module.variance_epsilon
        module.forward = lambda x: _RMSNorm.apply(x, weights["weight"], epsilon, dtype)
    elif is_swiglu(module):
        gate, up, down = (children[name] for name in ("gate_proj", "up_proj", "down_proj"))
        if type(down) is nn.Linear and down.bias is None and not (down._forward_hooks or down._forward_pre_hooks):
            module.forward = lambda x: _SwiGLU.apply(gate(x), up(x), down.weight)
        else:
            module.forward = lambda x: down(_SwiGLU.apply(gate(x), up(x), None))
    elif adapter := _sole_adapter(module):
        parts = module.base_layer, module.lora_A[adapter], module.lora_B[adapter]._parameters, module.scaling[adapter]
        module.forward = lambda x: _adapted(x, *parts)
    elif type(module).__name__.endswith("RotaryEmbedding") and dtype != torch.float32:
        # Its tables take the format of its first argument. In fp32, they would promote queries and keys.
        tables = module.forward
        module.forward = lambda x, *args, **kwargs: tables(x.detach().to(dtype), *args, **kwargs)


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


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _Linear.apply(x, weight, bias) if kernels.prefers_onednn(x) else F.linear(x, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return kernels.linear(x, weight, bias).detach()  # As a view, the model could not change it in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return (
            kernels.linear(grad, weight.T) if ctx.needs_input_grad[0] else None,
            _d_weight(grad, x) if ctx.needs_input_grad[1] else None,
            grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[2] else None,
        )


def _d_weight(grad: Tensor, x: Tensor) -> Tensor:
    return kernels.linear(grad.reshape(-1, grad.shape[-1]).T, x.reshape(-1, x.shape[-1]).T)


class _RMSNorm(torch.autograd.Function):
    """The stock form keeps twice the memory and makes twice the passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        out, scale = _normalise(x, weight, epsilon, dtype)
        ctx.save_for_backward(x, weight, scale)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        return *_d_normalise(grad, x, weight, scale, ctx.needs_input_grad[1]), None, None


@kernels.fused_on_gpu
def _normalise(x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    scale = norm.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
    return (x * scale).mul_(weight).to(dtype), scale


@kernels.fused_on_gpu
def _d_normalise(grad: Tensor, x: Tensor, weight: Tensor, scale: Tensor, trained: bool) -> tuple[Tensor, Tensor | None]:
    unit = x * scale
    product = grad * unit
    d_weight = product.flatten(0, -2).sum(0) if trained else None
    along = product.mul_(weight).mean(-1, keepdim=True)
    return unit.mul_(-along).addcmul_(grad, weight).mul_(scale).to(x.dtype), d_weight


class _SwiGLU(torch.autograd.Function):
    """Keeps only its inputs for the backward pass. Given the next layer's weight, it applies that too."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor | None) -> Tensor:
        weight = None if weight is None else weight.to(gate.dtype)
        ctx.save_for_backward(gate, up, weight)
        return _gated(gate, up) if weight is None else kernels.linear(_gated(gate, up), weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        d_weight = _d_weight(grad, _gated(gate, up)) if ctx.needs_input_grad[2] else None
        return *_d_gated(grad if weight is None else kernels.linear(grad, weight.T), gate, up), d_weight


@kernels.fused_on_gpu
def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


@kernels.fused_on_gpu
def _d_gated(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)


def fuse_for_decoding(module: Any) -> None:
    """As ``fuse``, without autograd, for weights from ``kernels.pack``. With few rows, each call counts."""
    weights, children = module._parameters, module._modules
    if is_like(module, nn.Linear):
        module.forward = lambda x: kernels.linear(x, weights["weight"], weights["bias"])
    elif is_like(module, LlamaRMSNorm):
        epsilon = module.variance_epsilon
        module.forward = lambda x: torch.rms_norm(x, x.shape[-1:], weights["weight"], epsilon)
    elif is_swiglu(module):
        gate, up, down = (children[name] for name in ("gate_proj", "up_proj", "down_proj"))
        module.forward = lambda x: down.forward(F.silu(gate.forward(x), inplace=True).mul_(up.forward(x)))
