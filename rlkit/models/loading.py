"""Loads ``transformers`` models and puts their weights in the formats that training needs."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoTokenizer
from transformers.utils import find_adapter_config_file

from rlkit.errors import InputError, expect
from rlkit.models import lora as adapters
from rlkit.models.machine import choose_dtype

_HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only")


def load_tokenizer(name: str | os.PathLike[str], **options: Any) -> Any:
    """The model's tokenizer. Of ``options``, only those that say where to find it apply."""
    with _explained(name):
        wanted = {key: options[key] for key in (*_HUB_OPTIONS, "trust_remote_code") if key in options}
        return AutoTokenizer.from_pretrained(name, **wanted)


def load_model(
    kind: Any,
    name: str | os.PathLike[str],
    device: torch.device,
    dtype: torch.dtype,
    lora: adapters.LoRA | None = None,
    gradient_checkpointing: bool = False,
    **options: Any,
) -> Any:
    """Load with the auto class ``kind``. Only weights that stay frozen under an adapter are stored in ``dtype``."""
    if lora is not None:
        expect(lora, "add_to", "lora=rlkit.LoRA(r, alpha, target_modules)")
    name = os.fspath(name)
    with _explained(name):
        saved = find_adapter_config_file(name, **{key: options[key] for key in _HUB_OPTIONS if key in options})
        if saved and lora:
            raise InputError(f"{name} is an adapter, and goes on training as it is. Leave the LoRA settings out.")
        base = adapters.base_name(saved) if saved else name
        model = kind.from_pretrained(base, dtype=dtype if saved or lora else torch.float32, **options).to(device)
    if os.path.isdir(base):  # An adapter records this, and may be opened from another folder.
        model.name_or_path = os.path.abspath(base)
    if gradient_checkpointing:
        # transformers is renaming this method; the supported versions span both names.
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    if saved:
        return adapters.load(model, name)
    return lora.add_to(model) if lora else model


def prepare_weights(model: Any, dtype: str | torch.dtype | None) -> torch.dtype:
    """Put the trainable weights in fp32, in place, and return the format for matrix products."""
    if dtype is None:
        dtype = torch.bfloat16 if model.dtype == torch.bfloat16 else torch.float32
    dtype = choose_dtype(dtype, model.device)
    for weight in model.parameters():
        if weight.is_floating_point() and (weight.requires_grad or weight.dtype != dtype):
            weight.data = weight.data.float()
    return dtype


@contextlib.contextmanager
def _explained(name: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f'Cannot load the model "{name}". Give a hub id or a model\'s folder. {error}') from error
