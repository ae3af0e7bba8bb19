"""From hidden states to log-probs, a slice of the vocabulary at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.models import kernels, operations

_LOGITS_AT_ONCE = {"cpu": 2**20, "cuda": 2**28}
"""On a CPU, what stays in the cache; on a GPU, enough to hide the launches."""
_LOGITS_KEPT = 2**25
"""So many are kept for the backward pass. It computes the rest again."""


@dataclass(frozen=True)
class Head:
    """A model's output layer: ``softcap(scale * linear(hidden))``."""

    linear: nn.Linear
    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, model: Any) -> Head:
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(model.get_output_embeddings(), scale, getattr(config, "final_logit_softcapping", None))

    def finish(self, products: Tensor) -> Tensor:
        """The logits, in fp32, from the output of ``linear``."""
        return _logits(products, self.scale, self.softcap)

    def score(
        self, hidden: Tensor, temperature: Tensor, state: Tensor, token: Tensor, dtype: torch.dtype, accumulating: bool
    ) -> tuple[Tensor, Tensor]:
        """Log-probs and entropies ``[S]``, both differentiable, without ever holding ``[states, vocabulary]``.

        Args:
            hidden: ``[U, H]``, distinct states.
            temperature: ``[U]``.
            state: ``[S]``, the state that each token was drawn from.
            token: ``[S]``.
            dtype: The format of the matrix products.
            accumulating: See ``Backbone.accumulating``.
        """
        with torch.autocast(hidden.device.type, enabled=False):
            weight, bias = self.linear.weight, self.linear.bias
            in_place = accumulating and operations.can_add_in_place(weight)
            keep = _LOGITS_KEPT if torch.is_grad_enabled() else 0
            log_prob, entropy = _Score.apply(
                hidden.to(dtype), weight, bias, 1 / temperature[:, None], state, token, self, keep, in_place
            )
        return log_prob, entropy[state]


def _logits(products: Tensor, scale: float, softcap: float | None) -> Tensor:
    logits = products.float() if scale == 1 else products.float() * scale
    return logits if softcap is None else torch.tanh(logits / softcap) * softcap


def _slices(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, token: Tensor, kept: list[Tensor]
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor, Tensor]]:
    """For each slice of the vocabulary: its weights, its products, and each token's column and presence in it.

    The first products are taken out of ``kept``.
    """
    width = max(512, _LOGITS_AT_ONCE.get(hidden.device.type, 2**24) // len(hidden) // 256 * 256)
    for start in range(0, len(weight), width):
        words = slice(start, start + width)
        part = weight[words].to(hidden.dtype)
        offset = None if bias is None else bias[words].to(hidden.dtype)
        products = kept.pop(0) if kept else kernels.linear(hidden, part, offset)
        column = (token - start).clamp(0, len(part) - 1)
        yield words, part, products, column, column == token - start


@kernels.fused_on_gpu
def _summarise(products: Tensor, coldness: Tensor, scale: float, softcap: float | None) -> tuple[Tensor, Tensor]:
    """The log-sum-exp of a slice's tempered logits, and the entropy within the slice."""
    logits = _logits(products, scale, softcap)
    top = logits.amax(1, keepdim=True) * coldness
    logits = torch.addcmul(-top, logits, coldness)
    weights = logits.exp()
    total = weights.sum(1)
    return top[:, 0] + total.log(), total.log() - weights.mul_(logits).sum(1) / total


@kernels.fused_on_gpu
def _d_products(
    products: Tensor, coldness: Tensor, lse: Tensor, a: Tensor, b: Tensor | None, scale: float, softcap: float | None
) -> Tensor:
    """The gradient of the products, where that of the tempered logits is ``p * (a + b * log p)``."""
    logits = _logits(products, scale, softcap)
    log_p = torch.addcmul(-lse, logits, coldness)
    factor = (a if b is None else torch.addcmul(a, log_p, b)) * _slope(logits, coldness, scale, softcap)
    return log_p.exp_().mul_(factor)


def _slope(logits: Tensor, coldness: Tensor, scale: float, softcap: float | None) -> Tensor:
    """d tempered logit / d product."""
    return coldness * scale if softcap is None else coldness * scale * (1 - (logits / softcap).square())


class _Score(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        coldness: Tensor,
        state: Tensor,
        token: Tensor,
        head: Head,
        keep: int,
        in_place: bool,
    ) -> tuple[Tensor, Tensor]:
        picked = hidden.new_zeros(len(token))
        summaries, ctx.kept = [], []
        for words, _, products, column, present in _slices(hidden, weight, bias, token, []):
            if words.stop * len(hidden) <= keep:
                ctx.kept.append(products)
            picked = torch.where(present, products[state, column], picked)
            summaries.append(_summarise(products, coldness, head.scale, head.softcap))
        lses, entropies = (torch.stack(values) for values in zip(*summaries, strict=True))
        lse = lses.logsumexp(0)
        entropy = ((lses - lse).exp() * (entropies - (lses - lse))).sum(0)
        logit = head.finish(picked)
        ctx.save_for_backward(hidden, weight, bias, coldness, state, token, logit, lse, entropy)
        ctx.head, ctx.in_place = head, weight if in_place else None
        ctx.set_materialize_grads(False)
        return logit * coldness[state, 0] - lse[state], entropy

    @staticmethod
    def backward(ctx: Any, d_log_prob: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, coldness, state, token, logit, lse, entropy = ctx.saved_tensors
        scale, softcap = ctx.head.scale, ctx.head.softcap
        d_log_prob = torch.zeros_like(logit) if d_log_prob is None else d_log_prob
        a, b = torch.zeros_like(lse).index_add_(0, state, -d_log_prob), None
        if d_entropy is not None:
            a, b = a - d_entropy * entropy, -d_entropy[:, None]
        d_picked = d_log_prob * _slope(logit, coldness[state, 0], scale, softcap)

        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] and ctx.in_place is None else None
        total = d_weight if ctx.in_place is None else operations.gradient(ctx.in_place)
        d_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for words, part, products, column, present in _slices(hidden, weight, bias, token, ctx.kept):
            grad = _d_products(products, coldness, lse[:, None], a[:, None], b, scale, softcap)
            # Added before rounding: for a confident token, the two terms nearly cancel.
            grad.view(-1).index_add_(0, state * grad.shape[1] + column, d_picked * present)
            grad = grad.to(hidden.dtype)
            d_hidden += kernels.linear(grad, part.T)
            if total is not None:
                total[words].add_(kernels.outer(grad, hidden))
            if d_bias is not None:
                d_bias[words] = grad.sum(0)
        return d_hidden, d_weight, d_bias, *[None] * 6
