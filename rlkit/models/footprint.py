"""The memory that a learner's pass keeps of each token, from the shapes of a model's weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from rlkit.models.multimodal import tower_weights


def layer_bytes(model: Any, dtype: torch.dtype, experts_per_token: int) -> int:
    """What a token keeps in a layer, on average. ``model`` may be on the meta device.

    Two norms keep their float32 input and their output. Each matrix keeps its side that is not the residual stream.
    """
    config, width = model.config.get_text_config(), 0
    hidden, outside = (
        config.hidden_size,
        {*tower_weights(model), getattr(model.get_output_embeddings(), "weight", None)},
    )
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | Conv1D) and module.weight not in outside and ".lora_" not in name:
            size = module.weight.numel() if isinstance(module, Conv1D) else module.in_features * module.out_features
            if not (name.endswith("down_proj") and module.weight.requires_grad):  # That input is computed again.
                width += size // hidden
        elif hasattr(module, "q_norm") and outside.isdisjoint(module.parameters()):
            width += sum(getattr(getattr(module, part, None), "out_features", 0) for part in ("q_proj", "k_proj"))
        elif (stack := module._parameters.get("down_proj")) is not None and stack.ndim == 3:
            width += experts_per_token * (2 * hidden + 3 * stack.shape[1] * stack.shape[2] // hidden)
    return 8 * hidden + (2 * hidden + width // config.num_hidden_layers) * dtype.itemsize


def token_bytes(config: Any, per_layer: int, recomputes: bool) -> int:
    """In all layers, with the gradients of the one that the backward pass is in."""
    layers = config.num_hidden_layers
    return per_layer + (per_layer + 4 * config.hidden_size * layers if recomputes else per_layer * layers)


def token_budget(kind: str, dtype: torch.dtype, prefix: int, memory: int, held: int, per_token: int) -> int:
    """Enough tokens for full speed on this ``kind`` of device and to repay a ``prefix``, within what ``held`` leaves.

    The rest of the memory is for an engine and the logits.
    """
    enough = 2048 // dtype.itemsize if kind == "cpu" else 32768
    return max(1, min(enough + prefix, max(memory * 55 // 100 - held, memory // 5) // per_token))
