"""Stock operations in forms that make fewer passes over memory, and keep less of it for the backward pass."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlkit.models.forward import kernels

_GELU = (8 / math.pi) ** 0.5, 0.044715 * (8 / math.pi) ** 0.5
"""``gelu(x) = x sigmoid(a x + b x ** 3)``."""


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not torch.is_grad_enabled():
        return kernels.linear(x, weight, bias)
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


def frozen_linear(x: Tensor, weight: Callable[[], Tensor], bias: Tensor | None, start: Tensor | None = None) -> Tensor:
    """A linear layer, added onto any ``start``. It keeps nothing: going back, it asks for its weight again."""
    return (_FrozenLinear.apply if torch.is_grad_enabled() else _frozen_linear)(x, weight, bias, start)


def _frozen_linear(x: Tensor, weight: Callable[[], Tensor], bias: Tensor | None, start: Tensor | None) -> Tensor:
    matrix = weight()
    x, bias = x.to(matrix.dtype), None if bias is None else bias.to(matrix.dtype)
    return kernels.linear(x, matrix, bias) if start is None else kernels.linear_onto(start, x, matrix, bias)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Callable[[], Tensor], bias: Tensor | None, start: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _frozen_linear(x, weight, bias, start).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs_x, _, needs_bias, needs_start = ctx.needs_input_grad
        d_bias = grad.flatten(0, -2).sum(0) if needs_bias else None
        return kernels.linear(grad, ctx.weight().T) if needs_x else None, None, d_bias, grad if needs_start else None


def stand_in(master: Tensor, value: Tensor) -> Tensor:
    """``value``, whose gradient goes to ``master``."""
    return _StandIn.apply(master, value) if master.requires_grad and torch.is_grad_enabled() else value


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, master: Tensor, value: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _d_weight(grad: Tensor, x: Tensor) -> Tensor:
    return kernels.outer(grad.reshape(-1, grad.shape[-1]), x.reshape(-1, x.shape[-1]))


class RMSNorm(torch.autograd.Function):
    """The stock form keeps three times the memory and makes twice the passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype, feeds_a_block: bool) -> Tensor:
        out, scale = _normalise(x, weight, epsilon, dtype)
        # A block keeps its input anyway. Unless that was rounded or scaled to nothing, it holds this one's too.
        exact = x.is_cpu and x.dtype == dtype == torch.float32
        ctx.from_output = feeds_a_block and exact and bool(weight.abs().min() > 1e-12)
        ctx.save_for_backward(out if ctx.from_output else x, weight, scale)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kept, weight, scale = ctx.saved_tensors
        factor = weight.reciprocal() if ctx.from_output else scale
        return *_d_normalise(grad, kept, factor, weight, scale, ctx.needs_input_grad[1]), None, None, None


@kernels.fused_on_gpu
def _normalise(x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    scale = norm.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
    return (x * scale).mul_(weight).to(dtype), scale


@kernels.fused_on_gpu
def _d_normalise(
    grad: Tensor, x: Tensor, factor: Tensor, weight: Tensor, scale: Tensor, trained: bool
) -> tuple[Tensor, Tensor | None]:
    """``x * factor`` is the normalised input."""
    unit = x * factor
    product = grad * unit
    d_weight = product.flatten(0, -1 - weight.ndim).sum(0) if trained else None
    along = product.mul_(weight).mean(-1, keepdim=True)
    return unit.mul_(-along).addcmul_(grad, weight).mul_(scale).to(x.dtype), d_weight


class SwiGLU(torch.autograd.Function):
    """Or GeGLU. Keeps only its inputs for the backward pass. Given the next layer's weight, it applies that too."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor | None, activation: str = "silu") -> Tensor:
        weight, ctx.activation = None if weight is None else weight.to(gate.dtype), activation
        ctx.save_for_backward(gate, up, weight)
        return _gated(gate, up, activation) if weight is None else kernels.linear(_gated(gate, up, activation), weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        d_gated = grad if weight is None else kernels.linear(grad, weight.T)
        d_gate, d_up, gated = _d_gated(d_gated, gate, up, ctx.activation, ctx.needs_input_grad[2])
        return d_gate, d_up, None if gated is None else _d_weight(grad, gated), None


class GatedRMSNorm(torch.autograd.Function):
    """An RMS norm with ``silu(gate)`` as a factor, before or after it. Keeps only its inputs for the backward pass.

    ``x`` and ``gate`` are ``[..., groups, size]``, and ``weight`` is ``[groups, size]``.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, gate_first: bool) -> Tensor:
        if gate_first:
            out, scale = _normalise(_gated(gate.float(), x, "silu"), weight, epsilon, x.dtype)
        else:
            out, scale = _normalise(x, weight, epsilon, torch.float32)
            out = _gated(gate.float(), out, "silu").to(x.dtype)
        ctx.save_for_backward(x, gate, weight, scale)
        ctx.gate_first = gate_first
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, gate, weight, scale), trained = ctx.saved_tensors, ctx.needs_input_grad[2]
        gate, grad = gate.float(), grad.float()
        if ctx.gate_first:
            grad, d_weight = _d_normalise(grad, _gated(gate, x, "silu"), scale, weight, scale, trained)
            d_gate, d_x, _ = _d_gated(grad, gate, x, "silu", False)
        else:
            d_gate, grad, _ = _d_gated(grad, gate, (x * scale).mul_(weight), "silu", False)
            d_x, d_weight = _d_normalise(grad, x, scale, weight, scale, trained)
        return d_x, d_gate, d_weight, None, None


class SquaredReLU(torch.autograd.Function):
    """Keeps only its output, which the next layer keeps anyway."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(out := x.relu().square_())
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ctx.saved_tensors[0].sqrt().mul_(grad).mul_(2)


def activate(x: Tensor, activation: str) -> Tensor:
    """SiLU, or GELU in its tanh form, without autograd."""
    if activation == "silu":
        return F.silu(x)
    return _gelu_share(x).mul_(x) if _is_cpu_float32(x) else F.gelu(x, approximate="tanh")


def _is_cpu_float32(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32


def _gelu_share(x: Tensor) -> Tensor:
    """``gelu(x) / x`` by a sigmoid, which is several times as fast as tanh on a CPU."""
    return torch.addcmul(x.new_tensor(_GELU[0]), x, x, value=_GELU[1]).mul_(x).sigmoid_()


@kernels.fused_on_gpu
def _gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return activate(gate, activation).mul_(up)


@kernels.fused_on_gpu
def _d_gated(
    grad: Tensor, gate: Tensor, up: Tensor, activation: str, trained: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The two gradients and, if the next layer's weight is ``trained``, ``_gated`` again."""
    if activation == "silu":
        active, d_gate = F.silu(gate), torch.ops.aten.silu_backward(grad, gate)
    elif _is_cpu_float32(gate):
        active = (share := _gelu_share(gate)) * gate
        slope = torch.addcmul(gate.new_tensor(_GELU[0]), gate, gate, value=3 * _GELU[1]).mul_(active)
        d_gate = slope.lerp_(gate.new_ones(()), share).mul_(grad)
    else:
        active, d_gate = activate(gate, activation), torch.ops.aten.gelu_backward(grad, gate, approximate="tanh")
    return d_gate.mul_(up), active * grad, active.mul_(up) if trained else None


def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Llama's ``apply_rotary_pos_emb``, in two passes over its input where that makes five."""
    tables = cos.unsqueeze(1), *sin.unsqueeze(1).chunk(2, -1)
    turn: Any = _Turn.apply if torch.is_grad_enabled() else _turn
    return turn(q, *tables), turn(k, *tables)


def _turn(x: Tensor, cos: Tensor, first_sin: Tensor, second_sin: Tensor, sign: int = 1) -> Tensor:
    out = x * cos
    (first, second), (new_first, new_second) = x.chunk(2, -1), out.chunk(2, -1)
    new_first.addcmul_(second, first_sin, value=-sign)
    new_second.addcmul_(first, second_sin, value=sign)
    return out


class _Turn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *tables: Tensor) -> Tensor:
        ctx.tables = tables
        return _turn(x, tables[0], tables[1], tables[2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, first_sin, second_sin = ctx.tables
        return _turn(grad, cos, second_sin, first_sin, -1), None, None, None


def can_add_in_place(weight: Tensor) -> bool:
    """Whether a backward pass that only fills ``grad`` can add to this one itself, unseen by autograd.

    For a table as large as the vocabulary, that saves holding a second one in each pass.
    """
    return (
        weight.requires_grad and weight.is_leaf and not (weight._backward_hooks or weight._post_accumulate_grad_hooks)
    )


def gradient(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


class Embedding(torch.autograd.Function):
    """For a weight that ``can_add_in_place``."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.ids, ctx.weight, ctx.padding = ids, weight, -1 if padding is None else padding
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        learns, in_place = ctx.ids != ctx.padding, kernels.fills_every_grad()
        total = gradient(ctx.weight) if in_place else torch.zeros_like(ctx.weight)
        total.index_add_(0, ctx.ids[learns], grad[learns])
        return None, None if in_place else total, None
