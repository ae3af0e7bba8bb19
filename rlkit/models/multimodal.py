"""The parts of a multimodal checkpoint that text does not reach."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn


def is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config


def unused_modules(model: Any) -> list[str]:
    """The names of the vision and audio towers, and of their connectors."""
    if not is_multimodal(model.config):
        return []
    text = [model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()]
    used = {
        weight for part in [*text, getattr(model, "score", None)] if part is not None for weight in part.parameters()
    }

    def search(module: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in module.named_children():
            if (weights := set(child.parameters())) and not weights & used:
                yield prefix + name
            elif not weights <= used:
                yield from search(child, f"{prefix}{name}.")

    return list(search(model, ""))
