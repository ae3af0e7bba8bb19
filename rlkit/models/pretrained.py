"""What policies and scalar models share: a ``transformers`` model with its tokenizer, loaded and saved."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import nn

from rlkit.chat import Processor
from rlkit.distributed import ranks, sharding
from rlkit.errors import InputError
from rlkit.models import export
from rlkit.models import lora as adapters
from rlkit.models.loading import load_model, load_tokenizer, prepare_weights
from rlkit.models.lora import LoRA
from rlkit.models.machine import choose_device, choose_dtype
from rlkit.models.processors import with_processor, with_settings
from rlkit.models.weights.view import Weights
from rlkit.process import release_freed_memory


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
        self.processor = Processor.given_as(tokenizer)
        self.model, self.tokenizer = model, self.processor.tokenizer if self.processor else tokenizer
        adapters.check_layers(model)
        self.weights = Weights(adapters.unwrap(model), prepare_weights(model, dtype))
        self._processor_files = export.processor_files(self.weights.model)

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        device: str | torch.device = "auto",
        dtype: str | torch.dtype = "auto",
        lora: LoRA | None = None,
        load_in_4bit: bool = False,
        chat_template: str | None = None,
        gradient_checkpointing: bool = False,
        shard: bool = False,
        train_vision: bool = False,
        max_pixels: int | None = None,
        processor_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Load a model and its tokenizer from the hub or a folder. A saved LoRA adapter goes on training.

        Args:
            name: The hub id or the folder.
            device: By default a GPU, if there is one.
            dtype: The format of matrix products. ``"auto"`` is bfloat16 where the processor is fast at it.
            lora: Train a new adapter, and freeze the model.
            load_in_4bit: Quantise the frozen model's linear layers. With ``lora``, that is QLoRA.
            chat_template: In the place of the tokenizer's: a Jinja file, its text, or a model that has one.
            gradient_checkpointing: Recompute each layer in the backward pass, to save memory.
            shard: Under ``torchrun``, shard on the way to the device. A learner shards only what is already there.
                The ranks of a machine load in turn, so its memory holds one whole model at a time.
            train_vision: Train the vision tower and its connector too. With ``lora``, the adapter reaches them.
            max_pixels: A picture with more is scaled down, before the model's processor gets it.
            processor_kwargs: Settings of the image processor, such as ``do_image_splitting``.
            options: For the ``from_pretrained`` of ``transformers``, such as ``revision`` and ``trust_remote_code``.
        """
        device = choose_device(device)
        dtype = choose_dtype(dtype, device)
        shard = shard and ranks.join()
        tokenizer = load_tokenizer(name, chat_template, **options)
        how = {"on_host": shard, "load_in_4bit": load_in_4bit, "gradient_checkpointing": gradient_checkpointing}
        how["train_vision"] = train_vision

        def load() -> Any:
            model = load_model(cls._auto_class, name, device, dtype, lora, **how | cls._options | options)
            own_template = chat_template is not None
            reader = with_processor(tokenizer, model, name, max_pixels, processor_kwargs, own_template, **options)
            loaded = cls(model, reader, dtype)
            if shard:
                sharding.shard(loaded, device)
                release_freed_memory()
            return loaded

        return ranks.in_turns(load) if shard else load()

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def dtype(self) -> torch.dtype:
        """The format of matrix products, and of the weights that engines and exports get."""
        return self.weights.dtype

    def save_pretrained(self, folder: str | os.PathLike[str], *, merge: bool = False) -> None:
        """Write the weights in ``dtype``. With LoRA that is the adapter or, with ``merge``, a whole model."""
        folder = Path(folder)
        if adapters.has_adapter(self.model) and not merge:
            export.write_adapter(self.model, self.weights, folder)
        else:
            export.write_model(self.weights, folder, **self._exported_tokenizer()[1])
        self.save_preprocessing(folder)

    def save_preprocessing(self, folder: str | os.PathLike[str]) -> None:
        """Write only the files of the tokenizer and the processor."""
        if (tokenizer := self._exported_tokenizer()[0]) is not None:
            tokenizer.save_pretrained(folder)
        for name, content in with_settings(self._processor_files, self.processor).items():
            Path(folder, name).write_bytes(content)

    def _exported_tokenizer(self) -> tuple[Any, dict[str, Any]]:
        """The tokenizer to save, and what the saved config must say to match it."""
        return self.tokenizer, {}
