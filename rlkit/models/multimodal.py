"""The parts of a multimodal checkpoint that text does not reach."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn


def is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config


def tower_weights(model: Any) -> list[Tensor]:
    """Those of the vision and audio towers and of their connectors: all that text does not use."""
    if not is_multimodal(model.config):
        return []
    text = [model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()]
    used = {
        weight for part in [*text, getattr(model, "score", None)] if part is not None for weight in part.parameters()
    }
    return [weight for weight in model.parameters() if weight not in used]


def frozen_weights(model: Any, train_vision: bool) -> list[Tensor]:
    """The ``tower_weights`` that are not to be trained."""
    towers = set(tower_weights(model))
    return [w for name, w in model.named_parameters() if w in towers and (not train_vision or "audio" in name)]


def modules_of(model: nn.Module, weights: Iterable[Tensor]) -> list[str]:
    """The names of the largest modules that have nothing but some of ``weights``."""
    chosen = set(weights)

    def search(module: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in module.named_children():
            if (own := set(child.parameters())) and own <= chosen:
                yield prefix + name
            elif own & chosen:
                yield from search(child, f"{prefix}{name}.")

    return list(search(model, ""))
