"""Loads the processor of a vision-language model."""

from __future__ import annotations

import warnings
from typing import Any

import transformers
from transformers import AutoProcessor

from rlkit.models.loading import find_file, hub_options

_FILES = ("processor_config.json", "preprocessor_config.json")


def no_videos() -> Any:
    """Stands for the video processor, which a processor insists on, rlkit never calls, and needs torchvision."""
    return object.__new__(transformers.BaseVideoProcessor)


def load_processor(model: Any, name: str, tokenizer: Any, own_template: bool, **options: Any) -> Any | None:
    """The processor beside ``name`` or, for an adapter, beside its model. ``None`` for a model that takes only text.

    It is given ``tokenizer``. With ``own_template``, that keeps its chat template; else the processor's comes first.
    """
    if getattr(model.config, "vision_config", None) is None:
        return None
    for source, hub in [(name, hub_options(options)), (model.name_or_path, getattr(model, "hub_options", {}))]:
        if any(find_file(source, file, **hub) for file in _FILES):
            break
    else:
        return None
    trust = bool(options.get("trust_remote_code"))
    try:
        processor = AutoProcessor.from_pretrained(source, trust_remote_code=trust, video_processor=no_videos(), **hub)
    except (ImportError, OSError, ValueError) as error:
        warnings.warn(f"{name} will refuse pictures, since its processor does not load: {error}", stacklevel=2)
        return None
    if not (hasattr(processor, "image_processor") and getattr(processor, "image_token", None)):
        return None
    processor.tokenizer = tokenizer
    if own_template:
        processor.chat_template = tokenizer.chat_template
    return processor
