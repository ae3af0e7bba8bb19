"""A language model that gives a number in the place of logits: a critic, or a reward model."""

from __future__ import annotations

import os
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from rlkit.data import require
from rlkit.errors import InputError
from rlkit.models import lora as adapters
from rlkit.models.backbone import Backbone, States
from rlkit.models.loading import load_model, load_tokenizer, prepare_weights
from rlkit.models.lora import LoRA
from rlkit.models.machine import choose_device, choose_dtype


class ScalarModel(nn.Module):
    """Scores batches with a causal ``...ForSequenceClassification`` model that has one output.

    The arguments are those of ``Policy``.
    """

    def __init__(self, model: Any, tokenizer: Any = None, dtype: str | torch.dtype | None = None) -> None:
        super().__init__()
        self.model, self.tokenizer = model, tokenizer
        classifier = adapters.unwrap(model)
        if not hasattr(classifier, "score") or classifier.config.num_labels != 1:
            raise InputError(
                f"{type(classifier).__name__} is not a causal model with one output. "
                "Load a language model with ScalarModel.from_pretrained, which gives it such a head."
            )
        self.dtype = prepare_weights(model, dtype)
        classifier.score.float()
        self.backbone = Backbone(classifier.base_model, self.dtype)

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        device: str | torch.device = "auto",
        dtype: str | torch.dtype = "auto",
        lora: LoRA | None = None,
        gradient_checkpointing: bool = False,
        **options: Any,
    ) -> ScalarModel:
        """As ``Policy.from_pretrained``. A language model gets a new, random head, which is trained under LoRA too."""
        device = choose_device(device)
        dtype = choose_dtype(dtype, device)
        kind = AutoModelForSequenceClassification
        model = load_model(kind, name, device, dtype, lora, gradient_checkpointing, **{"num_labels": 1} | options)
        return cls(model, load_tokenizer(name, **options), dtype)

    @property
    def head(self) -> nn.Module:
        return adapters.unwrap(self.model).score

    @property
    def device(self) -> torch.device:
        return self.model.device

    def forward(self, batch: TensorDict) -> Tensor:
        """``[N]`` in fp32 on the model's device: the score at each row's last token, in one pass."""
        require(batch, [("tokens", "id"), "length"], "ScalarModel")
        states = self.backbone.read(batch, to_end=True)
        last = states.index.gather(1, batch["length"].to(self.device)[:, None] - 1)[:, 0]
        return self.head(states.hidden.index_select(0, last).float())[:, 0]

    def values(self, batch: TensorDict) -> Tensor:
        """``[N, T]`` likewise: the value of the state in which each sampled token was drawn, and 0 elsewhere."""
        require(batch, [("tokens", "id"), ("tokens", "sampled"), "length"], "ScalarModel")
        return values_before(self.head, self.backbone.read(batch), batch["tokens", "sampled"])

    def save_pretrained(self, folder: str | os.PathLike[str], *, merge: bool = False) -> None:
        """As ``Policy.save_pretrained``."""
        adapters.save(self.model, folder, merge)
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)


def values_before(head: nn.Module, states: States, sampled: Tensor) -> Tensor:
    """``[N, T]``: ``head`` on the state that predicts each sampled token."""
    values = head(states.hidden.index_select(0, states.before(sampled)).float())[:, 0]
    return values.new_zeros(sampled.shape).masked_scatter(sampled.to(values.device), values)
