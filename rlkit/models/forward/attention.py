"""rlkit's attention function for ``transformers``, and the arithmetic that its two uses share.

A model whose config names ``IMPLEMENTATION`` builds no mask, and hands its queries, keys and values to the
callable that was passed to ``forward`` as ``rlkit_attention``. As an argument, that callable is replayed by
activation checkpointing. ``sparse_attention.py`` passes ``None`` for it, and the module's own mask applies.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from rlkit.models.forward import kernels
from rlkit.models.forward.cache_shape import Name

IMPLEMENTATION = "rlkit"
MASKED = -1e30
"""Finite, so that a query with no key in some block gets weight 0 there and not NaN."""


class Layer(NamedTuple):
    """One layer's attention settings.

    Attributes:
        window: A query sees only the last so many positions, its own included.
        chunk: Positions are cut into chunks of this length, and a query sees only its own.
        sinks: ``[H]``, for each head the score of one more key, whose value is zero.
    """

    number: int
    scale: float
    window: int | None
    softcap: float | None
    chunk: int | None = None
    sinks: Tensor | None = None

    @property
    def names(self) -> tuple[Name, Name]:
        return (self.number, "keys"), (self.number, "values")

    @property
    def is_local(self) -> bool:
        return bool(self.window or self.chunk)

    def within(self, length: int) -> Layer:
        """Without the limits that no sequence of ``length`` tokens reaches."""
        window, chunk = (limit if limit and limit < length else None for limit in (self.window, self.chunk))
        return self._replace(window=window, chunk=chunk) if self.is_local else self

    def first_seen(self, positions: Any) -> Any:
        """The earliest position that a query at each of ``positions`` sees, which may be negative."""
        if self.window:
            return positions - (self.window - 1)
        return positions - positions % self.chunk if self.chunk else positions * 0


Attention = Callable[[Tensor, Tensor, Tensor, Layer], Tensor]
"""Takes q ``[1, H, tokens, D]`` and k, v ``[1, kv heads, tokens, D or Dv]``. Returns ``[1, tokens, H, Dv]``."""


def _dispatch(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    *,
    rlkit_attention: Attention | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    unknown = [name for name, value in others.items() if isinstance(value, Tensor) and value.is_floating_point()]
    if unknown or (attention_mask is not None and rlkit_attention is not None):
        raise NotImplementedError(f"its attention has {', '.join(unknown) or 'a form of its own'}")
    # Some models pass their window only through the mask, so it is read from the config.
    config: Any = module.config
    number: Any = module.layer_idx
    kind = kinds[number] if (kinds := getattr(config, "layer_types", None)) else "sliding_attention"
    window = getattr(config, "sliding_window", None) if kind == "sliding_attention" else None
    chunk = config.attention_chunk_size if kind == "chunked_attention" else None
    layer = Layer(number, q.shape[-1] ** -0.5 if scaling is None else scaling, window or None, softcap, chunk, s_aux)
    if rlkit_attention is None:
        return _by_mask(q, k, v, layer, attention_mask), None
    return rlkit_attention(q, k, v, layer), None


def _by_mask(q: Tensor, k: Tensor, v: Tensor, layer: Layer, bias: Tensor | None) -> Tensor:
    """For a batch of whole sequences, whose module has said in ``bias`` ``[B, 1 or H, Q, S]`` what each query sees."""
    if bias is None or layer.softcap is not None:
        raise NotImplementedError("its sparse attention has a form of its own")
    if layer.sinks is not None:
        k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
        sinks = layer.sinks.view(-1, 1, 1).expand(*q.shape[:3], 1)
        bias = torch.cat([bias.expand(*q.shape[:3], -1), sinks], 3)
    # A kv head's queries as one matrix, so that its keys are read once.
    heads, bias = (len(k), k.shape[1], -1), bias.to(q.dtype).expand(*q.shape[:3], -1)
    parts = q.reshape(*heads, q.shape[3]), k.to(q.dtype), v.to(q.dtype), bias.reshape(*heads, k.shape[2])
    return F.scaled_dot_product_attention(*parts, scale=layer.scale).reshape(*q.shape[:3], -1).transpose(1, 2)


AttentionInterface.register(IMPLEMENTATION, _dispatch)


def attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Attention and its log-sum-exp by plain products, without autograd. ``q`` is ``[..., Q, D]``."""
    scores = _scores(q, k, layer)
    weights, lse = softmax_and_lse(scores if bias is None else scores.add_(bias))
    return _product(weights.to(v.dtype), v.mT), lse


def softmax_and_lse(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The largest weight gives the log-sum-exp without a second exponential of all the scores."""
    weights = scores.softmax(-1)
    return weights, scores.amax(-1) - weights.amax(-1).log_()


def attend_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, layer: Layer, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of q, k and v. Given the ``out`` and ``lse`` over more keys, it gives these keys' share."""
    scores = _scores(q, k, layer)
    d_scores = _product(grad, v).sub_((grad * out).sum(-1, keepdim=True))
    if layer.softcap is not None:
        d_scores *= 1 - (scores / layer.softcap).square()
    weights = (scores if bias is None else scores.add_(bias)).sub_(lse[..., None]).exp_()
    d_scores *= weights
    dq, dk = _product(d_scores, k.mT), _product(q.mT, d_scores.mT).mT
    return dq.mul_(layer.scale), dk.mul_(layer.scale), _product(grad.mT, weights.mT).mT


def _scores(q: Tensor, k: Tensor, layer: Layer) -> Tensor:
    """``[..., Q, S]`` in fp32, scaled and capped."""
    if q.dtype == torch.float16:  # The products of Qwen2's queries and keys are beyond its range.
        q, k = q.float(), k.float()
    exact = q.dtype == torch.float32  # Then the scale can go on the smaller tensor.
    scores = _product(q * layer.scale, k) if exact else _product(q, k).float().mul_(layer.scale)
    return scores if layer.softcap is None else scores.div_(layer.softcap).tanh_().mul_(layer.softcap)


def _product(a: Tensor, b: Tensor) -> Tensor:
    return kernels.linear(a, b) if b.ndim == 2 else a @ b.mT


def merge(out: Tensor, lse: Tensor, other: Tensor, other_lse: Tensor) -> Tensor:
    """Turn ``out`` into the attention over its keys and those of ``other``, in place."""
    return out.lerp_(other, torch.sigmoid(other_lse - lse).unsqueeze(-1).to(out.dtype))


def add_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Give the sinks their share of the attention, in place. Returns the log-sum-exp with them."""
    out *= torch.sigmoid(lse - sinks).unsqueeze(-1)
    return torch.logaddexp(lse, sinks)


def sinks_gradient(grad: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """``grad`` and ``out`` are ``[H, Q, D]``. ``out`` and ``lse`` are those after ``add_sinks``."""
    return -((sinks[:, None] - lse).exp() * (grad.float() * out).sum(-1)).sum(1)
