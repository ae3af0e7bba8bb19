"""A second tree of modules over the same parameters.

rlkit runs a model with its own attention, without dropout, and with a few faster operations. It does so on
a twin, made for the call, so that the user's model stays exactly as it was given.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer


def twin(model: nn.Module, adapt: Callable[[Any], None] | None = None, /, **settings: Any) -> Any:
    """Copy the modules of ``model`` in eval mode.

    Args:
        model: Its parameters and hooks are shared with the copy.
        adapt: Called on each copied module, children first. It may set the module's ``forward``.
        settings: Values for the copy's config.
    """
    configs: dict[int, PreTrainedConfig] = {}

    def configure(config: PreTrainedConfig) -> PreTrainedConfig:
        if id(config) not in configs:
            new = configs[id(config)] = copy.copy(config)
            for name in config.sub_configs:  # A multimodal wrapper builds its masks by its text model's config.
                if isinstance(inner := vars(config).get(name), PreTrainedConfig):
                    vars(new)[name] = configure(inner)
            vars(new).update(settings)
        return configs[id(config)]

    def build(module: nn.Module) -> nn.Module:
        new: Any = object.__new__(type(module))
        state = vars(new)
        state.update(vars(module), training=False)
        state["_modules"] = {name: None if child is None else build(child) for name, child in module._modules.items()}
        # A forward pass may add to these two: dynamic RoPE, and transformers' recording of outputs.
        state["_buffers"], state["_forward_hooks"] = module._buffers.copy(), module._forward_hooks.copy()
        if isinstance(config := state.get("config"), PreTrainedConfig):
            state["config"] = configure(config)
        if getattr(state.get("forward"), "func", None) is checkpoint:
            del state["forward"]  # A twin of a twin must not run the first one's layers.
        if adapt is not None:
            adapt(new)
        if isinstance(new, GradientCheckpointingLayer) and new.gradient_checkpointing:
            # transformers checkpoints only in training mode, which would also switch dropout on.
            state["forward"] = functools.partial(checkpoint, new.forward, use_reentrant=False)
        return new

    return build(model)


def without_checkpointing(module: Any) -> None:
    """An ``adapt`` for a twin that has no backward pass."""
    if isinstance(module, GradientCheckpointingLayer):
        module.gradient_checkpointing = False
