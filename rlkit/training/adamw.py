"""The optimiser that a learner makes for itself."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from rlkit.distributed import sharding
from rlkit.errors import InputError, import_extra

Optim = Literal["adamw_torch", "adamw_8bit"]


def make_adamw(
    kind: Optim, groups: Iterable[dict[str, Any]], model: nn.Module, **settings: Any
) -> torch.optim.Optimizer:
    """``settings`` are ``lr``, ``betas``, ``eps`` and ``weight_decay``. ``model`` has the weights of the ``groups``."""
    groups = [group | {"params": alike} for group in groups for alike in sharding.apart(group["params"])]
    if kind == "adamw_torch":
        return torch.optim.AdamW(groups, **settings, fused=True)
    if kind != "adamw_8bit":
        raise InputError(f"optim is adamw_torch or adamw_8bit, not {kind!r}.")
    if any(isinstance(weight, DTensor) and weight.requires_grad for group in groups for weight in group["params"]):
        raise InputError(
            "--optim adamw_8bit cannot train sharded weights. Under torchrun, use it with --lora_r, or leave it out: "
            "each rank then holds only its share of Adam's moments."
        )
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}

    class AdamW8bit(import_extra("bitsandbytes", "8bit").optim.AdamW8bit):  # type: ignore[misc]
        def get_config(self, group_number: int, number: int, group: dict[str, Any]) -> dict[str, Any]:
            """Embeddings keep 32 bits, as in ``transformers``: most of their rows get a gradient only rarely."""
            config = super().get_config(group_number, number, group)
            return config | {"optim_bits": 32} if id(group["params"][number]) in embeddings else config

    return AdamW8bit(groups, **settings)
