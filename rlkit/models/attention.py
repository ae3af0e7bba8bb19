"""rlkit's attention function for ``transformers``, and the arithmetic that its two uses share.

A model whose config names ``IMPLEMENTATION`` builds no mask, and hands its queries, keys and values to the
callable that was passed to ``forward`` as ``rlkit_attention``. As an argument, that callable is replayed by
activation checkpointing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

IMPLEMENTATION = "rlkit"
MASKED = -1e30
"""Finite, so that a query with no key in some block gets weight 0 there and not NaN."""


class Layer(NamedTuple):
    """One layer's attention settings. A query sees the last ``window`` positions, its own included."""

    number: int
    scale: float
    window: int | None
    softcap: float | None


Attention = Callable[[Tensor, Tensor, Tensor, Layer], Tensor]
"""Takes q ``[1, H, tokens, D]`` and k, v ``[1, kv heads, tokens, D]``. Returns ``[1, tokens, H, D]``."""


def _dispatch(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    rlkit_attention: Attention,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    unknown = [name for name, value in others.items() if isinstance(value, Tensor) and value.is_floating_point()]
    if unknown or mask is not None or k.shape != v.shape:
        raise NotImplementedError(f"its attention has {', '.join(unknown) or 'a form of its own'}")
    # Some models pass their window only through the mask, so it is read from the config.
    config: Any = module.config
    number: Any = module.layer_idx
    kinds = getattr(config, "layer_types", None)
    window = getattr(config, "sliding_window", None) if not kinds or kinds[number] == "sliding_attention" else None
    layer = Layer(number, q.shape[-1] ** -0.5 if scaling is None else scaling, window or None, softcap)
    return rlkit_attention(q, k, v, layer), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


def attention_scores(q: Tensor, k: Tensor, layer: Layer) -> Tensor:
    """``[..., Q, S]`` in fp32, scaled and capped."""
    scores = (q @ k.mT).float().mul_(layer.scale)
    return scores if layer.softcap is None else scores.div_(layer.softcap).tanh_().mul_(layer.softcap)


def attend(q: Tensor, k: Tensor, v: Tensor, *, layer: Layer, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Attention and its log-sum-exp by plain products, for what no fused kernel takes. No autograd."""
    scores = attention_scores(q, k, layer).add_(bias)
    return scores.softmax(-1).to(v.dtype) @ v, scores.logsumexp(-1)


def merge(out: Tensor, lse: Tensor, other: Tensor, other_lse: Tensor) -> Tensor:
    """Turn ``out`` into the attention over its keys and those of ``other``, in place."""
    return out.lerp_(other, torch.sigmoid(other_lse - lse).unsqueeze(-1).to(out.dtype))
