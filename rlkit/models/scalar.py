"""A language model that gives a number in the place of logits: a critic, or a reward model."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from rlkit.data import require
from rlkit.errors import InputError
from rlkit.models import lora as adapters
from rlkit.models.forward.backbone import Backbone, States
from rlkit.models.pretrained import Pretrained
from rlkit.models.weights.twin import twin_with


class ScalarModel(Pretrained):
    """Scores batches with a causal ``...ForSequenceClassification`` model that has one output.

    The arguments are those of ``Policy``. ``from_pretrained`` gives a language model a new, random head, which is
    trained under LoRA too.
    """

    _auto_class = AutoModelForSequenceClassification
    _options: ClassVar[dict[str, Any]] = {"num_labels": 1}

    def __init__(self, model: Any, tokenizer: Any = None, dtype: str | torch.dtype | None = None) -> None:
        super().__init__(model, tokenizer, dtype)
        classifier = adapters.unwrap(model)
        if not hasattr(classifier, "score") or classifier.config.num_labels != 1:
            raise InputError(
                f"{type(classifier).__name__} is not a causal model with one output. "
                "Load a language model with ScalarModel.from_pretrained, which gives it such a head."
            )
        self.backbone = Backbone(classifier.base_model, self.weights, self.processor)

    @classmethod
    def frozen(cls, model: Any, processor: Any = None) -> ScalarModel | None:
        """One that only scores, and leaves ``model`` as it is. ``None`` for an encoder, or a ``forward`` of its own."""
        model = adapters.unwrap(model)
        if not (hasattr(model, "score") and type(model).forward.__module__.startswith("transformers.")):
            return None
        return cls(
            twin_with(model, {w: nn.Parameter(w.detach(), False) for w in model.parameters() if w.requires_grad}),
            processor,
        )

    @property
    def head(self) -> nn.Module:
        return adapters.unwrap(self.model).score

    def _exported_tokenizer(self) -> tuple[Any, dict[str, Any]]:
        """``transformers`` reads the score at the last token that is not the pad, so no text may end with the pad."""
        if (tokenizer := self.tokenizer) is None:
            return None, {}
        ends = {tokenizer.eos_token_id}
        if tokenizer.chat_template:
            turns = [{"role": role, "content": "."} for role in ("user", "assistant")]
            ends.update(tokenizer.apply_chat_template(turns, return_dict=True)["input_ids"][-1:])
        special = [i for i, token in sorted(tokenizer.added_tokens_decoder.items()) if token.special]
        usable = (i for i in (tokenizer.pad_token_id, *special) if i is not None and i not in ends)
        # Without one, transformers scores one text at a time, and refuses a batch.
        if (pad := next((i for i in usable if i < self.backbone.vocabulary), None)) is not None:
            tokenizer = copy.deepcopy(tokenizer)
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad)
        return tokenizer, {"pad_token_id": pad}

    def _score(self, hidden: Tensor) -> Tensor:
        """``head`` with its rounded weights, in float32."""
        weights = self.weights.view(self.head, merge=True)._parameters
        return F.linear(hidden, weights["weight"].float(), None if (bias := weights["bias"]) is None else bias.float())

    def forward(self, batch: TensorDict) -> Tensor:
        """``[N]`` in fp32 on the model's device: the score at each row's last token, in one pass."""
        require(batch, [("tokens", "id"), "length"], "ScalarModel")
        states = self.backbone.read(batch, to_end=True)
        last = states.index.gather(1, batch["length"].to(self.device)[:, None] - 1)[:, 0]
        return self._score(states.hidden.index_select(0, last).float())[:, 0]

    def values(self, batch: TensorDict) -> Tensor:
        """``[N, T]`` likewise: the value of the state in which each sampled token was drawn, and 0 elsewhere."""
        require(batch, [("tokens", "id"), ("tokens", "sampled"), "length"], "ScalarModel")
        return values_before(self._score, self.backbone.read(batch), batch["tokens", "sampled"])


def values_before(head: Callable[[Tensor], Tensor], states: States, sampled: Tensor) -> Tensor:
    """``[N, T]``: ``head`` on the state that predicts each sampled token."""
    values = head(states.hidden.index_select(0, states.before(sampled)).float())[:, 0]
    return values.new_zeros(sampled.shape).masked_scatter(sampled.to(values.device), values)
