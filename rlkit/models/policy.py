"""A causal language model as a policy."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from tensordict import TensorDict, is_non_tensor
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM

from rlkit.chat import end_tokens
from rlkit.data import require
from rlkit.errors import InputError
from rlkit.models import lora as adapters
from rlkit.models.forward.backbone import Backbone, States
from rlkit.models.forward.passes import score_rows
from rlkit.models.forward.probe import body_of, find_head, is_causal
from rlkit.models.forward.truncation import cuts, kept_tokens
from rlkit.models.pretrained import Pretrained
from rlkit.models.weights.view import named_values

_LOGITS_AT_ONCE = 2**25


@dataclass(frozen=True)
class Scores:
    """A policy's per-token outputs for a batch: ``[N, T]`` in fp32 on its device, 0 where a token was not sampled."""

    log_prob: Tensor
    entropy: Tensor
    states: States
    from_logits: Tensor | None = None


class Policy(Pretrained):
    """Computes log-probs with a ``transformers`` causal LM, and tells engines when its weights have changed.

    Trainable weights are converted to fp32, so that any optimiser is safe. The generation config gains the
    chat template's EOS tokens. The model is otherwise left as it is.

    Args:
        model: The model, with or without a peft LoRA adapter.
        tokenizer: Needed to collect and to export, not to score text. For images, pass the processor instead.
        dtype: The compute dtype: ``"auto"``, ``"float32"``, ``"bfloat16"`` or ``"float16"``. By
            default, bfloat16 if the model is stored in it, else float32. float16 needs a ``Learner``'s loss scaling.

    Attributes:
        processor: Turns an image into tokens and tensors; ``None`` if the model takes only text.
        version: Incremented whenever a torch optimiser steps the weights, and on ``mark_updated``.
    """

    _auto_class = AutoModelForCausalLM

    def __init__(self, model: Any, tokenizer: Any = None, dtype: str | torch.dtype | None = None) -> None:
        super().__init__(model, tokenizer, dtype)
        self.head = find_head(self.causal_lm)
        if self.head is None:
            self.backbone = Backbone(
                self.causal_lm, self.weights, self.processor, "it computes its logits in its own way"
            )
        else:
            self.backbone = Backbone(body_of(self.causal_lm), self.weights, self.processor)
        if not (self.backbone.fast or is_causal(self.causal_lm)):
            raise InputError(
                f"{type(self.causal_lm).__name__} is not causal: a token's logits depend on what follows it. "
                "Models of BERT's kind need is_decoder=True."
            )
        if self.tokenizer is not None and (config := getattr(self.causal_lm, "generation_config", None)) is not None:
            # A base model's config lacks the token with which its chat template ends a turn.
            own = [config.eos_token_id] if isinstance(config.eos_token_id, int) else config.eos_token_id or []
            if missing := [token for token in end_tokens(self.tokenizer) if token not in own]:
                config.eos_token_id = [*own, *missing]
        self.version = 0
        self.register_load_state_dict_post_hook(_loaded)
        _policies.add(self)

    @property
    def causal_lm(self) -> Any:
        """The ``transformers`` model, inside peft's wrapper if there is one."""
        return adapters.unwrap(self.model)

    def mark_updated(self) -> None:
        """Tell engines that the weights were changed by something other than a torch optimiser."""
        self.version += 1

    def forward(
        self, batch: TensorDict, from_logits: Callable[[Tensor, slice], Tensor] | None = None, **options: Any
    ) -> Scores:
        """The sampled tokens' log-probs in one forward pass, at each row's temperature, top-p and top-k.

        Reads ``("tokens", "id")``, ``("tokens", "sampled")``, ``length``, ``temperature`` and any ``sampling``
        and ``("tokens", "experts")``. ``options`` go to ``Backbone.read``.

        ``from_logits(logits, tokens)`` is for losses that need the whole vocabulary. It gets the tempered logits
        ``[S, V]`` before a slice of the batch's sampled tokens, and gives a number for each. It is called again in the
        backward pass, so that no logits are kept.
        """
        require(batch, [("tokens", "id"), ("tokens", "sampled"), "length", "temperature"], "Policy")
        if not (batch["temperature"] > 0).all():
            raise InputError("Rows drawn at temperature 0 have no log-probs to learn from. Use a temperature above 0.")
        sampled = batch["tokens", "sampled"]
        rows, positions = sampled.nonzero().to(self.device).unbind(1)
        token = batch["tokens", "id"][sampled].to(self.device)
        settings, kind = (x.to(self.device) for x in sampling_of(batch).unique(dim=0, return_inverse=True))
        with self.weights.kept():
            states = self.backbone.read(batch, **{"replay": True} | options)
            # Siblings that have not parted yet share a state, and so its logits.
            distinct, state = (states.before(sampled) * len(settings) + kind[rows]).unique(return_inverse=True)
            hidden, sampling = (
                states.hidden.index_select(0, distinct // len(settings)),
                settings[distinct % len(settings)],
            )
            if self.head is None or not len(token):
                values = _score_logits(hidden, sampling, state, token)
            else:
                weights = self.weights.view(self.head.linear)._parameters
                values = self.head.score(weights, hidden, sampling, state, token, self.backbone.accumulating)
            own = [] if from_logits is None else [self._map_logits(from_logits, self.logits(batch, states), len(token))]
        zeros = torch.zeros(sampled.shape, device=self.device)
        log_prob, entropy, *own = (zeros.index_put((rows, positions), value) for value in (*values, *own))
        return Scores(log_prob, entropy, states, *own)

    def logits(self, batch: TensorDict, states: States) -> Callable[[slice], Tensor]:
        """Gives the tempered logits ``[S, V]``, in fp32, before any slice of the batch's sampled tokens."""
        sampled, head = batch["tokens", "sampled"], self.head
        hidden = states.hidden.index_select(0, states.before(sampled))
        temperature = batch["temperature"][sampled.nonzero()[:, :1]].to(self.device)
        if head is None:
            return lambda tokens: hidden[tokens].float() / temperature[tokens]
        weights = self.weights.view(head.linear)._parameters
        weight, bias = weights["weight"], weights["bias"]
        return lambda tokens: head.finish(F.linear(hidden[tokens].to(weight.dtype), weight, bias)) / temperature[tokens]

    def _map_logits(
        self, function: Callable[[Tensor, slice], Tensor], logits: Callable[[slice], Tensor], count: int
    ) -> Tensor:
        size = max(1, _LOGITS_AT_ONCE // self.backbone.vocabulary)
        slices = (slice(start, start + size) for start in range(0, max(count, 1), size))
        return torch.cat([checkpoint(lambda x: function(logits(x), x), x, use_reentrant=False) for x in slices])

    @torch.no_grad()
    def log_probs(self, batch: TensorDict, token_budget: int | None = None) -> Tensor:
        """``[N, T]`` on the batch's device, without a gradient, computed in micro-batches."""
        return score_rows(lambda part: [self(part).log_prob], batch, self.backbone, token_budget)[0]

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each parameter under its ``transformers`` name, in ``dtype``, with any LoRA adapter merged.

        Tied weights come once. The tensors may be the live ones: copy them before the next update. Sharded
        weights are gathered one at a time, so all ranks must go through them together.
        """
        return named_values(self.weights.view(merge=True))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _policies.add(self)


def sampling_of(batch: TensorDict) -> Tensor:
    """``[N, 3]``: each row's temperature, top-p and top-k."""
    temperature = batch["temperature"].float()
    given = batch.get("sampling", None)
    given = given if isinstance(given, TensorDict) and not is_non_tensor(given) else {}
    top_p, top_k = (given.get(name, torch.full_like(temperature, torch.nan)) for name in ("top_p", "top_k"))
    return torch.stack([temperature, top_p.nan_to_num(1.0), top_k.where(top_k > 0, torch.inf)], 1)


def _score_logits(logits: Tensor, sampling: Tensor, state: Tensor, token: Tensor) -> tuple[Tensor, Tensor]:
    """As ``Head.score``, for a model that gives its logits whole."""
    kept = tempered = logits.float() / sampling[:, :1]
    if cuts(sampling):
        kept = tempered.where(kept_tokens(logits.float(), sampling), -torch.inf)
    lse = kept.logsumexp(-1, keepdim=True)
    log_probs = (kept - lse).clamp(min=-1e30)
    return (tempered - lse)[state, token], -(log_probs.exp() * log_probs).sum(-1)[state]


_policies: weakref.WeakSet[Policy] = weakref.WeakSet()


def _loaded(policy: Policy, _: object) -> None:
    policy.mark_updated()


def _stepped(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """A tensor's own version counter will not do: fused AdamW leaves it alone."""
    stepped = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    for policy in list(_policies):
        if any(weight.requires_grad and id(weight) in stepped for weight in policy.parameters()):
            policy.mark_updated()


register_optimizer_step_post_hook(_stepped)
