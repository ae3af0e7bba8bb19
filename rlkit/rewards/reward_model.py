"""A ``transformers`` sequence classifier as a reward."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from rlkit.chat import Processor, Renderer, pictures_in
from rlkit.chat.messages import with_pictures
from rlkit.errors import InputError
from rlkit.model_input import ModelInput
from rlkit.rewards.text import Completion


class RewardModel:
    """Scores prompt and completion together with the model's one logit.

    Messages go through the reward model's own chat template. A text over ``max_length`` tokens gets ``None``.
    A causal model is run as a ``ScalarModel``, so a group's prompt is computed once.

    Args:
        model: An ``AutoModelForSequenceClassification`` with one label.
        tokenizer: Its tokenizer, or its processor. Without a processor it refuses pictures.
        max_length: By default, the most that the model and the tokenizer take.
        batch_size: Texts per forward pass.
    """

    def __init__(self, model: Any, tokenizer: Any, *, max_length: int | None = None, batch_size: int = 8) -> None:
        if model.config.num_labels != 1:
            raise InputError(f"A reward model has one output, and this has {model.config.num_labels}. Use another.")
        self.processor = Processor.given_as(tokenizer)
        tokenizer = self.processor.tokenizer if self.processor else tokenizer
        self.model, self.tokenizer, self.batch_size = model.eval(), tokenizer, batch_size
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", tokenizer.model_max_length)
        self.max_length = max_length or min(positions, tokenizer.model_max_length)
        from rlkit.models import ScalarModel

        self._causal = ScalarModel.frozen(model, self.processor)
        if self._causal is None:  # It would be given the placeholders alone.
            self.processor = None
        if self._causal is not None and not self._causal.backbone.fast:  # Padding may reach such a model's tokens.
            self.batch_size = 1
        self.__name__ = "reward_model"

    @classmethod
    def from_pretrained(
        cls, name: str | os.PathLike[str], *, device: str | None = None, max_pixels: int | None = None, **options: Any
    ) -> RewardModel:
        """Load from a folder or the hub, onto a GPU where there is one. ``options`` go to the constructor."""
        import torch
        from transformers import AutoModelForSequenceClassification

        from rlkit.models.loading import is_adapter, load_model, load_tokenizer
        from rlkit.models.machine import choose_device, choose_dtype
        from rlkit.models.processors import with_processor

        place, name = choose_device(device or "auto"), os.fspath(name)
        dtype = torch.float32 if place.type == "cpu" else choose_dtype("auto", place)
        labels: dict[str, Any] = {"num_labels": 1} if is_adapter(name) else {}
        model = load_model(AutoModelForSequenceClassification, name, place, dtype, frozen=True, **labels)
        return cls(model, with_processor(load_tokenizer(name), model, name, max_pixels), **options)

    def __call__(
        self, prompts: Sequence[Any], completions: Sequence[Completion], full_prompts: Sequence[Any] = (), **kwargs: Any
    ) -> list[float | None]:
        renderer = Renderer(self.processor or self.tokenizer)  # Not kept, so that the reward can be pickled.
        texts = [self._encode(renderer, *pair) for pair in zip(full_prompts or prompts, completions, strict=True)]
        lengths = [len(text.ids) for text in texts]
        fitting = sorted((i for i, n in enumerate(lengths) if 0 < n <= self.max_length), key=lengths.__getitem__)
        scores: dict[int, float] = {}
        for start in range(0, len(fitting), self.batch_size):
            batch = fitting[start : start + self.batch_size]
            scores.update(zip(batch, self._score([texts[i] for i in batch]), strict=True))
        return [scores.get(i) for i in range(len(texts))]

    def _encode(self, renderer: Renderer, prompt: Any, completion: Completion) -> ModelInput:
        if isinstance(prompt, str) and isinstance(completion, str):
            return ModelInput(renderer.encode(prompt + completion, True))
        messages = [
            *([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt),
            *([{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion),
        ]
        if not self.tokenizer.chat_template:
            raise InputError("The reward model has no chat template for these messages. Set tokenizer.chat_template.")
        messages = with_pictures(messages)
        if not self.processor and pictures_in(messages):
            raise InputError("The reward model takes only text, and the episode has a picture. Use one that sees them.")
        return renderer.input(renderer.text(messages))

    def _score(self, texts: list[ModelInput]) -> list[float]:
        import torch

        from rlkit.data import from_rows
        from rlkit.data.media import input_row

        batch = from_rows([input_row(text, len(text.ids)) for text in texts])
        with torch.no_grad():
            if self._causal is not None:
                return self._causal(batch).tolist()
            ids, pad = batch["tokens", "id"], getattr(self.model.config.get_text_config(), "pad_token_id", None)
            mask, device = torch.arange(ids.shape[1]) < batch["length"][:, None], self.model.device
            inputs = {"input_ids": ids.where(mask, pad or 0).to(device), "attention_mask": mask.long().to(device)}
            return self.model(**inputs).logits[:, 0].float().tolist()
