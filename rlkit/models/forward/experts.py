"""A mixture's experts as grouped products: the tokens are sorted by expert, and each weight is read once."""

from __future__ import annotations

import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.moe import _default_apply_gate

from rlkit.models.forward import kernels, operations

MATRICES = ("gate_up_proj", "up_proj", "down_proj")
Packed = tuple[Tensor, ...]
"""Each expert's matrix, from ``kernels.pack``."""

_LARGE = 2**20
"""From this many weights on, an expert's float32 product repays the cost of a call to oneDNN."""


def is_experts(module: nn.Module) -> bool:
    """Whether ``module`` follows the experts interface of ``transformers``, with weights that are not quantised."""
    names = {key for key, weight in module._parameters.items() if weight is not None}
    known = {*MATRICES, *(f"{name}_bias" for name in MATRICES)}
    return "is_transposed" in vars(module) and "down_proj" in names and names <= known and "forward" not in vars(module)


def is_llama4_block(module: nn.Module) -> bool:
    stock = type(module).__name__ == "Llama4TextMoe" and type(module.experts).__name__ == "Llama4TextExperts"
    return stock and "forward" not in vars(module)


def llama4_forward(block: Any) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Llama 4 sends every token through every expert, scaled by a gate that is 0 for all but the chosen ones.

    This gives the twin's experts the interface, and sends them the chosen tokens alone.
    """
    gate = types.MethodType(_default_apply_gate, block.experts)
    vars(block.experts).update(is_transposed=True, has_bias=False, has_gate=True, _apply_gate=gate)

    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.flatten(0, -2)
        gates, logits = block.router(x)
        gates, chosen = gates.topk(block.top_k)
        scaled = (x[:, None] * gates[..., None]).flatten(0, 1)
        routed = block.experts(scaled, chosen.view(-1, 1), scaled.new_ones(len(scaled), 1))
        return block.shared_expert(x) + routed.unflatten(0, chosen.shape).sum(1), logits

    return run


def never_waits(model: nn.Module, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether any experts of ``model`` run without a wait for the GPU, which a CUDA graph could not record."""
    stacks = [module._parameters["down_proj"] for module in model.modules() if "down_proj" in module._parameters]
    if not stacks:
        return not any("expert" in name for name, _ in model.named_parameters())
    return all(_has_kernel(device, dtype, weight.shape) for weight in stacks if weight is not None)


def is_grouped(module: nn.Module) -> bool:
    """Whether a twin's module was given ``forward``."""
    return getattr(vars(module).get("forward"), "func", None) is forward


def pack(module: Any, weight: Tensor) -> Packed:
    return tuple(kernels.pack(matrix, weight.dtype) for matrix in _by_output(module, weight))


def forward(module: Any, dtype: torch.dtype, accumulating: bool, x: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
    """``x`` ``[tokens, H]`` through the experts ``chosen`` ``[tokens, k]``, weighted by ``gates`` ``[tokens, k]``."""
    weights, k = module._parameters, chosen.shape[1]
    experts, order = chosen.flatten().sort(stable=True)

    def product(rows: Tensor, name: str) -> Tensor:
        weight = weights[name]
        ends = torch.searchsorted(experts, torch.arange(len(weight), device=x.device), right=True, out_int32=True)
        if isinstance(weight, tuple):
            out = _each(rows.to(dtype), weight, ends.tolist())
        elif _has_kernel(x.device, weight.dtype, weight.shape):
            out = F.grouped_mm(rows.to(weight.dtype), _by_output(module, weight).mT, offs=ends)
        else:
            in_place = accumulating and operations.can_add_in_place(weight)
            out = _Grouped.apply(rows.to(weight.dtype), weight, module.is_transposed, ends.tolist(), in_place)
        # In float32, in which the gradient of a bias then adds up.
        return out.add_(weights[f"{name}_bias"].float().index_select(0, experts)) if module.has_bias else out

    # A token that is selected k times would have its gradients added in no fixed order on a GPU.
    rows = x.to(dtype)
    rows = rows.repeat_interleave(k, 0).index_select(0, order) if x.requires_grad else rows.index_select(0, order // k)
    rows = _gated(module, product(rows, "gate_up_proj")) if module.has_gate else module.act_fn(product(rows, "up_proj"))
    rows = product(rows, "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, experts)
    rows = rows.index_select(0, order.argsort()).unflatten(0, (-1, k))
    return (rows * gates[..., None]).sum(1).to(x.dtype)


def _gated(module: Any, both: Tensor) -> Tensor:
    usual = module._apply_gate.__func__ is _default_apply_gate
    if usual and both.requires_grad and type(module.act_fn).__name__ in ("SiLU", "SiLUActivation"):
        return operations.SwiGLU.apply(*both.chunk(2, -1), None)
    return module._apply_gate(both)


def _by_output(module: Any, weight: Tensor) -> Tensor:
    """``[experts, out, in]``."""
    return weight.mT if module.is_transposed else weight


def _has_kernel(device: torch.device, dtype: torch.dtype, shape: Sequence[int]) -> bool:
    """Elsewhere, torch's grouped product reads the groups' sizes on the host and loops."""
    native = device.type == "cuda" and dtype == torch.bfloat16 and not torch.version.hip
    aligned = shape[0] < 1024 and shape[1] % 8 == 0 and shape[2] % 8 == 0
    return native and aligned and torch.cuda.get_device_capability(device)[0] in (9, 10)


def _groups(ends: list[int]) -> list[tuple[int, slice]]:
    """The experts that have tokens, with their rows."""
    return [(i, slice(*span)) for i, span in enumerate(itertools.pairwise([0, *ends])) if span[1] > span[0]]


def _prefers_onednn(matrix: Tensor) -> bool:
    return matrix.is_mkldnn or (kernels.prefers_onednn(matrix) and matrix.numel() >= _LARGE)


def _each(x: Tensor, matrices: Tensor | Packed, ends: list[int]) -> Tensor:
    """Each group of rows through its matrix ``[out, in]``, without autograd."""
    if _prefers_onednn(matrices[0]):
        return torch.cat([kernels.linear(x[rows], matrices[i]) for i, rows in _groups(ends)])
    out = x.new_empty(len(x), len(matrices[0]))
    for i, rows in _groups(ends):
        torch.mm(x[rows], matrices[i].T, out=out[rows])
    return out


class _Grouped(torch.autograd.Function):
    """With ``in_place``, it adds to the weight's ``grad`` itself, and so touches only the experts that had tokens."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, transposed: bool, ends: list[int], in_place: bool) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.transposed, ctx.ends, ctx.owner = transposed, ends, weight if in_place else None
        return _each(x, weight.mT if transposed else weight, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad = ctx.saved_tensors, grad.contiguous()
        d_x = _each(grad, weight if ctx.transposed else weight.mT, ctx.ends) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return d_x, None, None, None, None
        in_place = ctx.owner is not None and kernels.fills_every_grad()
        total = operations.gradient(ctx.owner) if in_place else torch.zeros_like(weight)
        (left, right), onednn = (x, grad) if ctx.transposed else (grad, x), _prefers_onednn(weight[0])
        for i, rows in _groups(ctx.ends):
            if onednn:
                total[i].add_(kernels.outer(left[rows], right[rows]))
            else:
                total[i].addmm_(left[rows].T, right[rows])
        return d_x, None if in_place else total, None, None, None
