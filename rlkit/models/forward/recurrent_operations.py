"""A convolution, and a scan over one chunk of tokens, with backward passes that keep little memory.

In bfloat16 on a GPU, ``transformers`` runs the kernels of a package in their place, where it is installed.
"""

from __future__ import annotations

import functools
import importlib.util
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlkit.models.forward.recurrence import Convolution, Scan

CHUNK = 64
"""The most tokens that ``scan_chunk`` should get: its work grows with their square."""
_LEAST_DECAY = -30.0
"""As good as forgotten. Lower logs would lead to subnormal numbers, on which a CPU is very slow."""


def takes_stock(work: Convolution | Scan) -> bool:
    """Without the package, ``transformers`` would take several times the memory."""
    if isinstance(work, Convolution) and work.shape.width > 4:  # Its kernel has no wider form.
        return False
    package = "causal_conv1d" if isinstance(work, Convolution) else "fla" if work.delta else "mamba_ssm"
    return work[0].is_cuda and work[0].dtype != torch.float32 and _is_installed(package)


@functools.cache
def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def decay(logs: Tensor) -> Tensor:
    return logs.clamp(_LEAST_DECAY, 0).exp_()


def inverse_length(x: Tensor) -> Tensor:
    """With the epsilon of the delta rule's kernels."""
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().add_(1e-6).rsqrt_()


def convolve(work: Convolution) -> Tensor:
    """The tokens as one sequence, with zeros before it."""
    x, weight, bias, silu, stock = work
    if not takes_stock(work):
        return _Convolve.apply(x, weight, bias, silu)
    bias = None if bias is None else bias.to(x.dtype)
    return stock(x.contiguous().T[None], weight.to(x.dtype), bias, activation="silu" if silu else None).squeeze(0).T


class _Convolve(torch.autograd.Function):
    """Sums of shifted copies, in fp32. A CPU's ``conv1d`` takes ten times as long over the weight's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        taps = weight.T.flip(0).float().contiguous()
        ctx.save_for_backward(x, taps, bias)
        ctx.silu, out = silu, _shifted_sum(x, taps, bias)
        return (F.silu(out, inplace=True) if silu else out).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, taps, bias = ctx.saved_tensors
        x, grad = x.float(), grad.float()
        if ctx.silu:
            grad = torch.ops.aten.silu_backward(grad, _shifted_sum(x, taps, bias))
        d_x, d_weight = grad * taps[0], None
        for back in range(1, len(taps)):
            d_x[:-back].addcmul_(grad[back:], taps[back])
        if ctx.needs_input_grad[1]:
            sums = [torch.linalg.vecdot(x[: -back or None], grad[back:], dim=0) for back in range(len(taps))]
            d_weight = torch.stack(sums[::-1], 1)
        return d_x, d_weight, grad.sum(0) if ctx.needs_input_grad[2] else None, None


def _shifted_sum(x: Tensor, taps: Tensor, bias: Tensor | None) -> Tensor:
    out = x * taps[0] if bias is None else torch.addcmul(bias, x, taps[0])
    for back in range(1, len(taps)):
        out[back:].addcmul_(x[:-back], taps[back])
    return out


def scan_chunk(work: Scan, state: Tensor | None, continues: bool) -> tuple[Tensor, Tensor | None]:
    """As ``work.stock``, for one decay in each head. The last state is computed only if the scan ``continues``."""
    q, k, v, g, beta = work.tensors
    logs, beta = (x.float().mT.unflatten(1, (k.shape[2], -1)) for x in (g[..., 0].cumsum(1), beta))
    return _Chunk.apply(q, k, v, logs.contiguous(), beta.contiguous(), state, work.delta, continues)


class _Chunk(torch.autograd.Function):
    """With ``c`` the running sum of log decays, ``e = exp(c)``, and ``W[i, j] = exp(c[i] - c[j]) beta[j]`` for j <= i:

        z = v                                                   in Mamba 2
        z = (I + below the diagonal(k k' * W))^-1 (v - e k S)   in the delta rule
        out = (q k' * W) z + e q S
        last S = e[-1] S + (k * W[-1])' z

    Queries and the delta rule's keys read alike, so they stand in one matrix ``x``, the keys below.
    Tensors are ``[batch, groups, heads of a group, tokens, size]``.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, c: Tensor, beta: Tensor, s: Any, delta: bool, continues: bool
    ) -> tuple[Tensor, Tensor | None]:
        count, groups, dtype = q.shape[1], q.shape[2], v.dtype
        x, inverse = torch.cat([q.transpose(1, 2), k.transpose(1, 2)], 2).float().contiguous()[:, :, None], None
        if delta:
            x.mul_(inverse := inverse_length(x))
        k, z = x[..., count:, :], _by_head(v, groups)
        readers = x if delta else x[..., :count, :]
        s = None if s is None else s.unflatten(1, (groups, -1))
        products, w, e = readers @ k.mT, _decays(c).mul_(beta[..., None, :]), decay(c)[..., None]
        mix = _times(products, w)
        read = None if s is None else _times(readers @ s, e)
        if delta:
            z = _solve(mix[..., count:, :], z if read is None else z - read[..., count:, :], upper=False)
        out = mix[..., :count, :] @ (z := z.contiguous())
        if read is not None:
            out += read[..., :count, :]
        last = k.mT @ (z * w[..., -1, :, None]) if continues else None
        if last is not None and s is not None:
            last.addcmul_(s, e[..., -1:, :])
        ctx.save_for_backward(x, inverse, z, products, c, beta, s)
        ctx.scale = q.shape[3] ** -0.5 if delta else 1.0
        result = torch.mul(out.flatten(1, 2).transpose(1, 2), ctx.scale, out=out.new_empty(v.shape, dtype=dtype))
        return result, None if last is None else last.flatten(1, 2)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_last: Tensor | None) -> tuple[Tensor | None, ...]:
        x, inverse, z, products, c, beta, s = ctx.saved_tensors
        w, e = (decays := _decays(c)) * beta[..., None, :], decay(c)[..., None]
        count, groups, delta = z.shape[3], z.shape[1], inverse is not None
        k, readers, mix = x[..., count:, :], x if delta else x[..., :count, :], _times(products, w)
        # The gradient of what each reader reads.
        y = z.new_empty(*z.shape[:3], readers.shape[3], z.shape[4])
        d_z = mix[..., :count, :].mT @ torch.mul(_by_head(d_out, groups), ctx.scale, out=y[..., :count, :])
        if d_last is not None:
            d_last = d_last.unflatten(1, (groups, -1))
            d_z.addcmul_(d_written := k @ d_last, w[..., -1, :, None])
        if delta:
            d_z = _solve(mix[..., count:, :].mT, d_z, upper=True)
            torch.neg(d_z, out=y[..., count:, :])
        d_mix = y @ z.mT
        d_mix[..., count:, :].diagonal(0, -2, -1).zero_()
        d_w = (d_mix * products).unflatten(3, (-1, count)).sum(3)
        d_products = _over_group(_times(d_mix, w))
        d_readers, d_k = d_products @ k, d_products.mT @ readers
        d_e, d_s = torch.zeros_like(c), None
        if s is not None:
            through = y @ s.mT
            d_e = torch.linalg.vecdot(through, readers).unflatten(3, (-1, count)).sum(3)
            d_readers += _over_group(_times(through, e))
            d_s = readers.mT @ _times(y, e)
        if d_last is not None:
            d_w[..., -1, :] += torch.linalg.vecdot(d_written, z)
            d_k += _over_group((z * w[..., -1, :, None]) @ d_last.mT)
            if d_s is not None:
                d_e[..., -1] += torch.linalg.vecdot(s.flatten(3), d_last.flatten(3))
                d_s.addcmul_(d_last, e[..., -1:, :])
        if delta:
            d_readers[..., count:, :] += d_k
            d_readers.addcmul_(x, torch.linalg.vecdot(x, d_readers)[..., None], value=-1).mul_(inverse)
            d_k = d_readers[..., count:, :]
        d_q, d_k, d_v = (t.flatten(1, 2).transpose(1, 2) for t in (d_readers[..., :count, :], d_k, d_z))
        d_beta = d_w.mul_(decays).sum(3)
        d_c = (d_w @ beta[..., None]).squeeze(4).addcmul_(d_beta, beta, value=-1).addcmul_(d_e, e[..., 0])
        return d_q, d_k, d_v, d_c, d_beta, None if d_s is None else d_s.flatten(1, 2), None, None


def _decays(c: Tensor) -> Tensor:
    return decay(c[..., None] - c[..., None, :]).tril_()


def _by_head(x: Tensor, groups: int) -> Tensor:
    return x.float().transpose(1, 2).unflatten(1, (groups, -1))


def _over_group(x: Tensor) -> Tensor:
    return x if x.shape[2] == 1 else x.sum(2, keepdim=True)


def _times(stacked: Tensor, factor: Tensor) -> Tensor:
    """The queries' half and any keys' half, each times ``factor``."""
    return (stacked.unflatten(3, (-1, factor.shape[3])) * factor[:, :, :, None]).flatten(3, 4)


def _solve(matrix: Tensor, x: Tensor, upper: bool) -> Tensor:
    """With ones for the diagonal. Transposed, because LAPACK goes by columns."""
    return torch.linalg.solve_triangular(matrix.mT, x.mT, upper=not upper, left=False, unitriangular=True).mT
