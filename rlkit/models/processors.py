"""Loads and saves the processor of a vision-language model."""

from __future__ import annotations

import copy
import json
import os
import warnings
from collections.abc import Mapping
from typing import Any

from transformers import AutoProcessor

from rlkit.chat import Processor
from rlkit.errors import InputError
from rlkit.models.loading import find_file, hub_options
from rlkit.models.lora import unwrap

_FILES = ("processor_config.json", "preprocessor_config.json")


def with_processor(
    tokenizer: Any,
    model: Any,
    name: str | os.PathLike[str],
    max_pixels: int | None = None,
    processor_kwargs: Mapping[str, Any] | None = None,
    own_template: bool = False,
    **options: Any,
) -> Any:
    """A ``Processor`` around ``tokenizer`` if the model takes pictures, or else the tokenizer.

    With ``own_template`` the tokenizer keeps its chat template; else the processor's comes first.
    """
    if (processor := _load(unwrap(model), os.fspath(name), options)) is None:
        if max_pixels or processor_kwargs:
            raise InputError(f"{name} takes no pictures, so max_pixels and processor_kwargs do not apply.")
        return tokenizer
    processor.tokenizer = tokenizer
    if own_template:
        processor.chat_template = tokenizer.chat_template
    return Processor(processor, max_pixels, processor_kwargs)


def with_settings(files: Mapping[str, bytes], processor: Processor | None) -> dict[str, bytes]:
    """A checkpoint's processor files, with the settings that the model is now given its pictures with."""
    if processor is None or (files and not processor.options):
        return dict(files)
    plain = copy.copy(processor.processor)
    vars(plain).pop("video_processor", None)
    config = json.loads(files.get(_FILES[0], "{}")) | plain.to_dict()
    config["image_processor"] |= processor.options
    written = {_FILES[0]: config, _FILES[1]: config["image_processor"] | {"processor_class": config["processor_class"]}}
    return {**files, **{name: json.dumps(value, indent=2).encode() for name, value in written.items()}}


def _load(model: Any, name: str, options: dict[str, Any]) -> Any | None:
    """The processor beside ``name`` or, for an adapter that has none, beside its model."""
    if getattr(model.config, "vision_config", None) is None:
        return None
    for source, hub in [(name, hub_options(options)), (model.name_or_path, getattr(model, "hub_options", {}))]:
        if any(find_file(source, file, **hub) for file in _FILES):
            break
    else:
        return None
    trust = bool(options.get("trust_remote_code"))
    try:
        processor = AutoProcessor.from_pretrained(source, trust_remote_code=trust, **hub)
    except (ImportError, OSError, ValueError) as error:
        cause = str(error).strip().partition(". ")[0]  # The rest may list every model that there is.
        warnings.warn(f"{name} will refuse pictures, since its processor does not load: {cause}.", stacklevel=2)
        return None
    return processor if hasattr(processor, "image_processor") and getattr(processor, "image_token", None) else None
