"""The optimiser that a learner makes for itself."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from rlkit.distributed import sharding
from rlkit.errors import InputError, RunError, import_extra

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


@torch.no_grad()
def reserve_moments(optimizer: Any) -> None:
    """Allocate the state of an optimiser from ``make_adamw`` now, and not in its first step.

    The first batch's passes then meet the memory that all later ones will, while they can still be made smaller.
    """
    try:
        for group_number, group in enumerate(optimizer.param_groups):
            for number, weight in enumerate(group["params"]):
                if optimizer.state.get(weight) or not weight.requires_grad:
                    continue
                if isinstance(optimizer, torch.optim.AdamW):
                    moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                    optimizer.state[weight] = {"step": torch.zeros((), device=weight.device)} | moments
                else:
                    optimizer.init_state(group, weight, group_number, number)
    except torch.OutOfMemoryError as error:
        raise RunError("Adam's moments do not fit in memory. Try --optim adamw_8bit, or --lora_r 16.") from error
