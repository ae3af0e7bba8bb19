"""What policies and scalar models share: a ``transformers`` model with its tokenizer, loaded and saved."""

from __future__ import annotations

import os
from typing import Any, ClassVar, Self

import torch
from torch import nn

from rlkit import ranks
from rlkit.errors import InputError
from rlkit.models import lora as adapters
from rlkit.models import sharding
from rlkit.models.loading import load_model, load_tokenizer, prepare_weights
from rlkit.models.lora import LoRA
from rlkit.models.machine import choose_device, choose_dtype


class Pretrained(nn.Module):
    """A subclass names the auto class that loads it, with that class's options, and sets ``backbone``."""

    _auto_class: ClassVar[Any]
    _options: ClassVar[dict[str, Any]] = {}

    def __init__(self, model: Any, tokenizer: Any = None, dtype: str | torch.dtype | None = None) -> None:
        super().__init__()
        if not hasattr(model, "config"):
            kind = type(self).__name__
            raise InputError(
                f"{kind} takes a transformers model, not a {type(model).__name__}. "
                f"To load one by its name or folder, use {kind}.from_pretrained(name)."
            )
        self.model, self.tokenizer = model, tokenizer
        self.dtype = prepare_weights(model, dtype)

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        device: str | torch.device = "auto",
        dtype: str | torch.dtype = "auto",
        lora: LoRA | None = None,
        gradient_checkpointing: bool = False,
        shard: bool = False,
        **options: Any,
    ) -> Self:
        """Load a model and its tokenizer from the hub or a folder. A saved LoRA adapter goes on training.

        Args:
            name: The hub id or the folder.
            device: By default a GPU, if there is one.
            dtype: The format of matrix products. ``"auto"`` is bfloat16 where the processor is fast at it.
            lora: Train a new adapter, and freeze the model.
            gradient_checkpointing: Recompute each layer in the backward pass, to save memory.
            shard: Under ``torchrun``, shard on the way to the device. A learner shards only what is already there.
            options: For the ``from_pretrained`` of ``transformers``.
        """
        device = choose_device(device)
        dtype = choose_dtype(dtype, device)
        shard = shard and ranks.join()
        place = torch.device("cpu") if shard else device
        model = load_model(cls._auto_class, name, place, dtype, lora, gradient_checkpointing, **cls._options | options)
        loaded = cls(model, load_tokenizer(name, **options), dtype)
        if shard:
            sharding.shard(loaded, device)
        return loaded

    @property
    def device(self) -> torch.device:
        return self.model.device

    def save_pretrained(self, folder: str | os.PathLike[str], *, merge: bool = False) -> None:
        """Write what ``from_pretrained`` opens. With LoRA that is the adapter or, with ``merge``, a whole model."""
        adapters.save(self.model, folder, merge)
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)
