"""A causal language model as a policy."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoModelForCausalLM

from rlkit.data import require
from rlkit.errors import InputError
from rlkit.models import lora as adapters
from rlkit.models.backbone import Backbone, States
from rlkit.models.passes import score_rows
from rlkit.models.pretrained import Pretrained
from rlkit.models.probe import find_head


@dataclass(frozen=True)
class Scores:
    """What a policy makes of a batch: ``[N, T]`` in fp32 on its device, 0 where a token was not sampled."""

    log_prob: Tensor
    entropy: Tensor
    states: States


class Policy(Pretrained):
    """Scores batches with a ``transformers`` causal LM, and tells engines when its weights have changed.

    Trainable weights are converted to fp32, so that any optimiser is safe. The model is otherwise left as it is.

    Args:
        model: The model, with or without a peft LoRA adapter.
        tokenizer: Needed to collect and to export, not to score.
        dtype: The format of matrix products: ``"auto"``, ``"float32"`` or ``"bfloat16"``. By default, bfloat16
            if the model is stored in it, else float32.

    Attributes:
        version: Rises whenever a torch optimiser steps the weights, and on ``mark_updated``.
    """

    _auto_class = AutoModelForCausalLM

    def __init__(self, model: Any, tokenizer: Any = None, dtype: str | torch.dtype | None = None) -> None:
        super().__init__(model, tokenizer, dtype)
        self.head = find_head(self.causal_lm)
        if self.head is None:
            self.backbone = Backbone(self.causal_lm, self.dtype, plain="it computes its logits in its own way")
        else:
            self.backbone = Backbone(self.causal_lm.base_model, self.dtype)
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

    def forward(self, batch: TensorDict, **options: Any) -> Scores:
        """Score the sampled tokens in one pass, under the full softmax at each row's temperature.

        Reads ``("tokens", "id")``, ``("tokens", "sampled")``, ``length`` and ``temperature``.
        ``options`` go to ``Backbone.read``.
        """
        require(batch, [("tokens", "id"), ("tokens", "sampled"), "length", "temperature"], "Policy")
        if not (batch["temperature"] > 0).all():
            raise InputError("Rows drawn at temperature 0 have no log-probs to learn from. Use a temperature above 0.")
        sampled = batch["tokens", "sampled"]
        rows, positions = sampled.nonzero().to(self.device).unbind(1)
        token = batch["tokens", "id"][sampled].to(self.device)
        temperatures, kind = (x.to(self.device) for x in batch["temperature"].float().unique(return_inverse=True))
        states = self.backbone.read(batch, **options)
        # Siblings that have not parted yet share a state, and so its logits.
        distinct, state = (states.before(sampled) * len(temperatures) + kind[rows]).unique(return_inverse=True)
        hidden = states.hidden.index_select(0, distinct // len(temperatures))
        temperature = temperatures[distinct % len(temperatures)]
        if self.head is None or not len(token):
            log_probs = (hidden.float() / temperature[:, None]).log_softmax(-1)
            finite = log_probs.clamp(min=torch.finfo(torch.float32).min)
            values = log_probs[state, token], -(finite.exp() * finite).sum(-1)[state]
        else:
            values = self.head.score(hidden, temperature, state, token, self.dtype, self.backbone.accumulating)
        zeros = torch.zeros(sampled.shape, device=self.device)
        log_prob, entropy = (zeros.index_put((rows, positions), value) for value in values)
        return Scores(log_prob, entropy, states)

    @torch.no_grad()
    def log_probs(self, batch: TensorDict, token_budget: int | None = None) -> Tensor:
        """``[N, T]`` on the batch's device, without a gradient, in as many passes as a batch of any size needs."""
        return score_rows(lambda part: [self(part).log_prob], batch, self.backbone, token_budget)[0]

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """What an engine loads: each parameter under its ``transformers`` name, with any adapter added in.

        Tied weights come once. The tensors may be the live ones: copy them before the next update. Sharded
        weights are gathered one at a time, so all ranks must go through them together.
        """
        return adapters.merged_weights(self.causal_lm)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _policies.add(self)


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
