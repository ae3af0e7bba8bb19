"""A ``transformers`` sequence classifier as a reward."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from typing import Any

from rlkit.chat import Renderer
from rlkit.errors import InputError
from rlkit.rewards.text import Completion


class RewardModel:
    """Scores prompt and completion together with the model's one logit.

    Messages go through the reward model's own chat template. A text over ``max_length`` tokens gets ``None``.

    Args:
        model: An ``AutoModelForSequenceClassification`` with one label.
        tokenizer: Its tokenizer.
        max_length: By default, the most that the model and the tokenizer take.
        batch_size: Texts per forward pass.
    """

    def __init__(self, model: Any, tokenizer: Any, *, max_length: int | None = None, batch_size: int = 8) -> None:
        if model.config.num_labels != 1:
            raise InputError(f"A reward model has one output, and this has {model.config.num_labels}. Use another.")
        self.model, self.tokenizer, self.batch_size = model.eval(), tokenizer, batch_size
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", tokenizer.model_max_length)
        self.max_length = max_length or min(positions, tokenizer.model_max_length)
        self.__name__ = "reward_model"

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], *, device: str | None = None, **options: Any) -> RewardModel:
        """Load from a folder or the hub, onto a GPU where there is one. ``options`` go to the constructor."""
        import torch
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        try:
            model, report = AutoModelForSequenceClassification.from_pretrained(
                name, dtype=torch.float32 if device == "cpu" else "auto", output_loading_info=True
            )
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot load the reward model {name}: {error}") from error
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"{name} has no weights for {missing[0]}, so it would score at random. Use a reward model."
            )
        return cls(model.to(device), AutoTokenizer.from_pretrained(name), **options)

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Completion], **kwargs: Any) -> list[float | None]:
        renderer = Renderer(self.tokenizer)  # Not kept, so that the reward can be pickled.
        texts = [self._encode(renderer, *pair) for pair in zip(prompts, completions, strict=True)]
        fitting = sorted(
            (i for i, ids in enumerate(texts) if 0 < len(ids) <= self.max_length), key=lambda i: len(texts[i])
        )
        scores: dict[int, float] = {}
        for start in range(0, len(fitting), self.batch_size):
            batch = fitting[start : start + self.batch_size]
            scores.update(zip(batch, self._score([texts[i] for i in batch]), strict=True))
        return [scores.get(i) for i in range(len(texts))]

    def _encode(self, renderer: Renderer, prompt: Any, completion: Completion) -> list[int]:
        if isinstance(prompt, str) and isinstance(completion, str):
            return self.tokenizer(prompt + completion)["input_ids"]
        messages = [
            *([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt),
            *([{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion),
        ]
        if not self.tokenizer.chat_template:
            raise InputError("The reward model has no chat template for these messages. Set tokenizer.chat_template.")
        return renderer.encode(renderer.text(messages))

    def _score(self, texts: list[list[int]]) -> list[float]:
        import torch

        # transformers reads the score at the last token that is not the pad id, so it would skip an EOS that is
        # also the pad. Padding with an id on which no text ends puts the score on each text's last token.
        config, ends = self.model.config.get_text_config(), {ids[-1] for ids in texts}
        own = getattr(config, "pad_token_id", None)
        pad = next(i for i in itertools.chain([own], itertools.count()) if i is not None and i >= 0 and i not in ends)
        lengths = torch.tensor([len(ids) for ids in texts], device=self.model.device)
        width = max(map(len, texts))
        input_ids = torch.tensor([ids + [pad] * (width - len(ids)) for ids in texts], device=self.model.device)
        mask = torch.arange(width, device=self.model.device) < lengths[:, None]
        config.pad_token_id = pad
        try:
            with torch.inference_mode():
                return self.model(input_ids=input_ids, attention_mask=mask.long()).logits[:, 0].float().tolist()
        finally:
            config.pad_token_id = own
