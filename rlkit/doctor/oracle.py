"""What plain ``transformers`` gives for some rows, and how far rounding alone may take a result from that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlkit.models import Policy
from rlkit.models.forward.probe import in_float32
from rlkit.models.weights.quantisation import is_quantised

_LEEWAY = 4
"""How many times the error of ``transformers`` itself, in the same format, is still rounding."""
_SCALE = 64.0
"""On a sum of log-probs, it keeps float16's gradients in range."""


class Row(NamedTuple):
    prompt: Sequence[int]
    completion: Sequence[int]


class Gap(NamedTuple):
    error: float
    limit: float


class Oracle:
    """Runs the policy's model a row at a time: in float32, and under autocast in the policy's format."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._model = policy, policy.causal_lm
        self._is_exact = policy.dtype == torch.float32
        self._has_experts = policy.backbone.routers is not None
        # The forward pass of bitsandbytes may repack a weight in place, so its layers are expanded.
        quantised = any(map(is_quantised, self._model.parameters()))
        self._narrow = policy.weights.view() if quantised else self._model
        is_wide = all(weight.dtype == torch.float32 for weight in self._model.parameters())
        self._wide = self._model if is_wide else in_float32(self._model, self._model)

    @torch.no_grad()
    def log_prob_gap(self, rows: Sequence[Row], got: Tensor) -> Gap:
        """The mean difference, in nats, from ``got``: the log-probs of all the completions' tokens."""
        expected = torch.cat([self._log_probs(row, rounded=False) for row in rows]).cpu()
        error = float((got - expected).abs().mean())
        if self._is_exact:
            return Gap(error, 1e-3)
        rounded = torch.cat([self._log_probs(row, rounded=True) for row in rows]).cpu()
        return Gap(error, self._limit(float((rounded - expected).abs().mean()), 0.005, 0.25))

    def gradient_gap(self, rows: Sequence[Row], got: Tensor) -> Gap:
        """The relative error of ``got``: the trained weights' gradient of the mean negative log-prob."""
        expected = self._gradient(rows, rounded=False)
        error = float((got - expected).norm() / expected.norm())
        if self._is_exact:
            return Gap(error, 1e-2)
        own = float((self._gradient(rows, rounded=True) - expected).norm() / expected.norm())
        return Gap(error, self._limit(own, 0.03, 0.4))

    def _limit(self, own: float, least: float, most: float) -> float:
        """``own`` is the error of ``transformers``; NaN if that overflows. Rounding can change a token's expert."""
        return min(most, _LEEWAY * own + least * (6 if self._has_experts else 1))

    def _log_probs(self, row: Row, rounded: bool) -> Tensor:
        policy, ids = self._policy, torch.tensor([[*row.prompt, *row.completion]], device=self._policy.device)
        with torch.autocast(policy.device.type, policy.dtype, enabled=rounded):
            logits = (self._narrow if rounded else self._wide)(input_ids=ids, use_cache=False).logits
        log_probs = logits[0, len(row.prompt) - 1 : -1].float().log_softmax(-1)
        return log_probs.gather(1, ids[0, len(row.prompt) :, None])[:, 0]

    def _gradient(self, rows: Sequence[Row], rounded: bool) -> Tensor:
        tokens = sum(len(row.completion) for row in rows)
        for row in rows:
            (self._log_probs(row, rounded).sum() * (-_SCALE / tokens)).backward()
        gradient = flat_gradient(self._policy) / _SCALE
        self._policy.zero_grad()
        return gradient


def flat_gradient(model: Any) -> Tensor:
    grads = (torch.zeros(w.shape) if w.grad is None else w.grad.cpu() for w in model.parameters() if w.requires_grad)
    return torch.cat([grad.flatten() for grad in grads])
