"""From hidden states to log-probs, a slice of the vocabulary at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlkit.models.forward import kernels, operations
from rlkit.models.forward.truncation import cuts, kept_tokens
from rlkit.models.machine import total_memory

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
        self, weights: Any, hidden: Tensor, sampling: Tensor, state: Tensor, token: Tensor, accumulating: bool
    ) -> tuple[Tensor, Tensor]:
        """Log-probs and entropies ``[S]``, both differentiable, without ever holding ``[states, vocabulary]``.

        Args:
            weights: The ``Parameters`` of a view of ``linear``.
            hidden: ``[U, H]``, distinct states.
            sampling: ``[U, 3]``: temperature, top-p and top-k. A token that they cut off is scored as if it had been
                kept, but adds nothing to the sum that normalises.
            state: ``[S]``, the state that each token was drawn from.
            token: ``[S]``.
            accumulating: See ``Backbone.accumulating``.
        """
        with torch.autocast(hidden.device.type, enabled=False):
            (weight, values), bias = weights.pair("weight"), weights["bias"]
            hidden, in_place = hidden.to(values.dtype), accumulating and operations.can_add_in_place(weight)
            keep = _LOGITS_KEPT if torch.is_grad_enabled() else 0
            if not cuts(sampling):
                settings = _Settings(self, values, 1 / sampling[:, :1].float(), None, keep, in_place)
                log_prob, entropy = _Score.apply(hidden, weight, bias, state, token, settings)
                return log_prob, entropy[state]
            # A cut needs all of a state's logits at once, so the states take turns.
            log_prob, entropy = torch.zeros(2, len(token), device=hidden.device)
            for start in range(0, len(hidden), size := max(1, _LOGITS_KEPT // len(values))):
                part, own = sampling[start : start + size], (state // size == start // size).nonzero()[:, 0]
                settings = _Settings(self, values, 1 / part[:, :1].float(), part, 0 if start else keep, in_place)
                local = state[own] - start
                scores = _Score.apply(hidden[start : start + size], weight, bias, local, token[own], settings)
                log_prob, entropy = log_prob.index_put((own,), scores[0]), entropy.index_put((own,), scores[1][local])
            return log_prob, entropy


class _Settings(NamedTuple):
    """``values`` is the rounded weight. ``cut`` is ``Head.score``'s ``sampling``, if that cuts."""

    head: Head
    values: Tensor
    inverse_temperature: Tensor
    cut: Tensor | None
    logits_kept: int
    in_place: bool


def scoring_bytes(logits: int, kind: str, memory: int) -> int:
    """What ``Head.score`` holds to go back through so many logits, on this ``kind`` of device with so many bytes."""
    at_once = min(logits, _logits_at_once(kind, memory))
    return 4 * (3 * at_once + min(logits - at_once, _LOGITS_KEPT))


def _logits_at_once(kind: str, memory: int) -> int:
    return min(_LOGITS_AT_ONCE[kind], memory // 256) if kind == "cuda" else _LOGITS_AT_ONCE.get(kind, 2**24)


def _logits(products: Tensor, scale: float, softcap: float | None) -> Tensor:
    logits = products.float() if scale == 1 else products.float() * scale
    # The cap is tanh, written as a sigmoid, which is several times as fast on a CPU.
    return logits if softcap is None else (logits * (2 / softcap)).sigmoid_().mul(2 * softcap).sub_(softcap)


def _slices(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, token: Tensor, kept: list[Tensor]
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor, Tensor]]:
    """For each slice of the vocabulary: its weights, its products, and each token's column and presence in it.

    The first products are taken out of ``kept``.
    """
    at_once = _logits_at_once(hidden.device.type, total_memory(hidden.device) if hidden.is_cuda else 0)
    width = max(512, at_once // len(hidden) // 256 * 256)
    for start in range(0, len(weight), width):
        words = slice(start, start + width)
        part = weight[words]
        offset = None if bias is None else bias[words].to(hidden.dtype)
        products = kept.pop(0) if kept else kernels.wide_linear(hidden, part, offset)
        column = (token - start).clamp(0, len(part) - 1)
        yield words, part, products, column, column == token - start


@kernels.fused_on_gpu
def _summarise(
    products: Tensor, factor: Tensor, floor: Tensor | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """The log-sum-exp of a slice's tempered logits, and the entropy within it. Products below ``floor`` are cut."""
    logits = _logits(products, scale, softcap)
    top = logits.amax(1, keepdim=True) * factor
    logits = torch.addcmul(-top, logits, factor)
    weights = logits.exp() if floor is None else logits.exp() * (products >= floor)
    total = weights.sum(1).clamp(min=1e-37)
    return top[:, 0] + total.log(), total.log() - weights.mul_(logits).sum(1) / total


@kernels.fused_on_gpu
def _d_products(
    products: Tensor,
    factor: Tensor,
    floor: Tensor | None,
    lse: Tensor,
    a: Tensor,
    b: Tensor | None,
    scale: float,
    softcap: float | None,
) -> Tensor:
    """The gradient of the products, where that of the tempered logits is ``p * (a + b * log p)``."""
    logits = _logits(products, scale, softcap)
    log_p = torch.addcmul(-lse, logits, factor)
    slope = (a if b is None else torch.addcmul(a, log_p, b)) * _slope(logits, factor, scale, softcap)
    grad = log_p.exp_().mul_(slope)
    return grad if floor is None else grad.mul_(products >= floor)


def _slope(logits: Tensor, factor: Tensor, scale: float, softcap: float | None) -> Tensor:
    """d tempered logit / d product, where ``factor`` is 1 / temperature."""
    if softcap is None:
        return factor * scale
    return torch.addcmul(logits.new_ones(()), logits, logits, value=-(softcap**-2)).mul_(factor * scale)


class _Score(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, token: Tensor, settings: _Settings
    ) -> tuple[Tensor, Tensor]:
        head, values, factor, cut, logits_kept, in_place = settings
        slices: Any = _slices(hidden, values, bias, token, [])
        floor = None
        if cut is not None:
            slices = list(slices)
            whole = torch.cat([products for _, _, products, *_ in slices], 1)
            floor = whole.where(kept_tokens(head.finish(whole), cut), torch.inf).amin(1, keepdim=True)
        picked = hidden.new_zeros(len(token))
        summaries, ctx.kept = [], []
        for words, _, products, column, present in slices:
            if words.stop * len(hidden) <= logits_kept:
                ctx.kept.append(products)
            picked = torch.where(present, products[state, column], picked)
            summaries.append(_summarise(products, factor, floor, head.scale, head.softcap))
        lses, entropies = (torch.stack(parts) for parts in zip(*summaries, strict=True))
        lse = lses.logsumexp(0)
        entropy = ((lses - lse).exp() * (entropies - (lses - lse))).sum(0)
        logit = head.finish(picked)
        ctx.save_for_backward(hidden, values, bias, factor, floor, state, token, logit, lse, entropy)
        ctx.head, ctx.in_place, ctx.dtype = head, weight if in_place else None, weight.dtype
        ctx.set_materialize_grads(False)
        return logit * factor[state, 0] - lse[state], entropy

    @staticmethod
    def backward(ctx: Any, d_log_prob: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, values, bias, factor, floor, state, token, logit, lse, entropy = ctx.saved_tensors
        scale, softcap = ctx.head.scale, ctx.head.softcap
        d_log_prob = torch.zeros_like(logit) if d_log_prob is None else d_log_prob
        a, b = torch.zeros_like(lse).index_add_(0, state, -d_log_prob), None
        if d_entropy is not None:
            a, b = a - d_entropy * entropy, -d_entropy[:, None]
        d_picked = d_log_prob * _slope(logit, factor[state, 0], scale, softcap)

        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        in_place = ctx.in_place is not None and kernels.fills_every_grad()
        d_weight = torch.zeros_like(values, dtype=ctx.dtype) if ctx.needs_input_grad[1] and not in_place else None
        total = operations.gradient(ctx.in_place) if in_place else d_weight
        d_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for words, part, products, column, present in _slices(hidden, values, bias, token, ctx.kept):
            grad = _d_products(products, factor, floor, lse[:, None], a[:, None], b, scale, softcap)
            # Added before rounding: for a confident token, the two terms nearly cancel.
            grad.view(-1).index_add_(0, state * grad.shape[1] + column, d_picked * present)
            grad = grad.to(hidden.dtype)
            d_hidden += kernels.linear(grad, part.T)
            if total is not None:
                total[words].add_(kernels.outer(grad, hidden))
            if d_bias is not None:
                d_bias[words] = grad.sum(0)
        return d_hidden, d_weight, d_bias, None, None, None
