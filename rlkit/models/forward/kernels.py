"""Every private torch operator that rlkit calls. Each is tested against the public operation that it replaces."""

from __future__ import annotations

import contextlib
import functools
import platform
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

COMPILING_OR_CAPTURING = threading.RLock()
"""Compiling waits for the whole GPU and reads its random generator. Either spoils another thread's graph capture."""
_WORTH_COMPILING = 2**23
_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
_ONEDNN_TYPES = {torch.float32} if _ONEDNN else set()
if _ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported():
    _ONEDNN_TYPES.add(torch.bfloat16)


def cpu_has_fast_bfloat16() -> bool:
    """Without these instructions, bf16 is many times slower than fp32."""
    return torch.bfloat16 in _ONEDNN_TYPES and torch.cpu._is_avx512_bf16_supported()


def prefers_onednn(x: Tensor) -> bool:
    """torch sends fp32 products to MKL, which reaches half of oneDNN's rate on AMD's AVX-512 processors."""
    return _ONEDNN and x.is_cpu and x.dtype == torch.float32


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear`` without autograd. ``weight`` may come from ``pack``."""
    if weight.is_mkldnn or (prefers_onednn(x) and x.numel()):
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def linear_onto(start: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``start + linear(x, weight, bias)``, added before the product is rounded. May change ``start``."""
    if weight.is_mkldnn or (prefers_onednn(x) and x.numel()):
        return torch.ops.mkldnn._linear_pointwise.binary(x, start, weight, bias, "add")
    out = start.flatten(0, -2).addmm_(x.flatten(0, -2), weight.T).view(start.shape)
    return out if bias is None else out.add_(bias)


def wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``linear`` of a matrix, with a float32 result where torch can give one: on a GPU."""
    if not (x.is_cuda and x.dtype != torch.float32):
        return linear(x, weight, bias)
    out = torch.mm(x, weight.T, out_dtype=torch.float32)
    return out if bias is None else out.add_(bias)


def fills_every_grad() -> bool:
    """In a backward pass: whether it is a plain ``backward()``, and not ``torch.autograd.grad``."""
    return torch.autograd._is_checkpoint_valid()


def gated_linear(x: Tensor, gate: Tensor, gate_bias: Tensor | None, up: Tensor, up_bias: Tensor | None) -> Tensor:
    """``silu(linear(x, gate)) * linear(x, up)`` without autograd, for weights from ``pack``."""
    if not gate.is_mkldnn:
        return F.silu(F.linear(x, gate, gate_bias), inplace=True).mul_(F.linear(x, up, up_bias))
    active = torch.ops.mkldnn._linear_pointwise.default(x, gate, gate_bias, "swish", [], "")
    return torch.ops.mkldnn._linear_pointwise.binary(x, active, up, up_bias, "mul")


def outer(a: Tensor, b: Tensor) -> Tensor:
    """``a.T @ b`` without autograd."""
    # oneDNN wants its first operand dense. With a third dimension, torch transposes on all threads.
    return linear(a.T[None].contiguous()[0], b.T) if prefers_onednn(a) else a.T @ b


def pack(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of a weight matrix, laid out for products with few rows."""
    if weight.is_cpu and dtype in _ONEDNN_TYPES:
        return torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype).contiguous(), 32)
    return weight.to(dtype, copy=True)


def flash_cpu(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool = False, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Attention ``[B, H, Q, D]`` and its log-sum-exp ``[B, H, Q]``, without autograd."""
    return torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=causal, attn_mask=bias, scale=scale)


def flash_cpu_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    causal: bool,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of q, k and v, for B = 1. Given the ``out`` and ``lse`` over more keys, it gives these keys' share."""
    # The kernel gives each thread whole kv heads. With one for each query head, there are enough to go round.
    grad, q, out, lse = (x[0].unflatten(0, (k.shape[1], -1)) for x in (grad, q, out, lse))
    k, v = (x.transpose(0, 1).expand(-1, q.shape[1], -1, -1) for x in (k, v))
    dq, dk, dv = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
        grad, q, k, v, out, lse, 0.0, causal, attn_mask=bias, scale=scale
    )
    return dq.flatten(0, 1)[None], dk.sum(1)[None], dv.sum(1)[None]


@functools.cache
def has_flash_cuda(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether ``flash_cuda`` can take such inputs."""
    return (
        device.type == "cuda"
        and dtype != torch.float32
        and head_size % 8 == 0
        and head_size <= 256
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def has_nvidia_flash(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """``has_flash_cuda``, with ``k_used`` and a log-sum-exp that can be read: ROCm's kernel differs in both."""
    return torch.version.hip is None and has_flash_cuda(device, dtype, head_size)


def flash_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    q_starts: Tensor,
    k_starts: Tensor,
    longest: tuple[int, int],
    *,
    causal: bool = False,
    window: int | None = None,
    k_used: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Variable-length attention ``[tokens, H, D]`` and its log-sum-exp ``[H, tokens]``.

    With ``causal``, a sequence's queries are the last of its keys.
    """
    left, right = (None, None) if window is None else (window - 1, 0)
    return torch.ops.aten._flash_attention_forward(
        *(q, k, v, q_starts, k_starts, *longest, 0.0, causal, False),
        scale=scale,
        window_size_left=left,
        window_size_right=right,
        seqused_k=k_used,
    )[:2]


def flash_cuda_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    q_starts: Tensor,
    k_starts: Tensor,
    longest: tuple[int, int],
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of a causal ``flash_cuda``. Given the ``out`` and ``lse`` over more keys, these keys' share."""
    left, right = (None, None) if window is None else (window - 1, 0)
    no_dropout = q.new_zeros(2, dtype=torch.uint64), q.new_empty(0)
    return torch.ops.aten._flash_attention_backward(
        *(grad, q, k, v, out, lse, q_starts, k_starts, *longest, 0.0, True, *no_dropout),
        scale=scale,
        window_size_left=left,
        window_size_right=right,
    )


@contextlib.contextmanager
def compiling_all(enabled: bool = True) -> Iterator[None]:
    """For the while, ``fused_on_gpu`` compiles for tensors of any size, so that small checks reach that code."""
    global _WORTH_COMPILING
    usual, _WORTH_COMPILING = _WORTH_COMPILING, 1 if enabled else _WORTH_COMPILING
    try:
        yield
    finally:
        _WORTH_COMPILING = usual


def fused_on_gpu(function: Function) -> Function:
    """Compile a function of pointwise operations and reductions when its first argument is large and on a GPU.

    On a CPU, compiling needs a C++ compiler and takes longer than a short run saves.
    """
    compiled = functools.cache(lambda: torch.compile(function, dynamic=True))

    @functools.wraps(function)
    def call(first: Tensor, *rest: Any) -> Any:
        if not (first.is_cuda and first.numel() >= _WORTH_COMPILING):
            return function(first, *rest)
        # Detached, or each layer's weights and each state of autograd would be compiled for anew.
        arguments = [x.detach() if isinstance(x, Tensor) else x for x in (first, *rest)]
        with COMPILING_OR_CAPTURING:  # Any call may compile again.
            return compiled()(*arguments)

    return cast(Function, call)
