"""Splits a batch into forward passes that fit in memory and keep shared prefixes together."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.data import trim
from rlkit.models.backbone import Backbone
from rlkit.models.machine import total_memory
from rlkit.models.tree import Ids, common_prefix


def default_token_budget(backbone: Backbone, batch: TensorDict) -> int:
    """Enough tokens for full speed and to repay a shared prefix, within the memory that the weights leave."""
    body = backbone.body
    config = body.config.get_text_config()
    hidden = config.hidden_size
    inner = getattr(config, "intermediate_size", None)
    per_layer = (10 * hidden + 4 * (inner if isinstance(inner, int) else 4 * hidden)) * backbone.dtype.itemsize
    layers = config.num_hidden_layers
    recomputes = any(getattr(module, "gradient_checkpointing", False) for module in body.modules())
    per_token = 2 * per_layer + 4 * hidden * layers if recomputes else per_layer * layers
    enough = 2048 // backbone.dtype.itemsize if body.device.type == "cpu" else 32768
    wanted = max(enough, int(2.5 * batch["length"].max()))
    # A trained weight has a gradient and two moments. The rest of the memory is for an engine and the logits.
    held = sum(w.nbytes * (4 if w.requires_grad else 1) for w in body.parameters())
    memory = total_memory(body.device)
    return max(1, min(wanted, max(memory * 55 // 100 - held, memory // 5) // per_token))


def plan_micro_batches(
    batch: TensorDict, token_budget: int, *, unit: str = "episode", shared: bool = True
) -> list[Tensor]:
    """The row numbers of each micro-batch.

    Args:
        batch: The rows.
        token_budget: The most tokens to compute in one pass. A unit that is larger gets a pass to itself.
        unit: Rows with the same value of this key stay together.
        shared: Whether a common prefix counts once. If not, padding counts.
    """
    ids = batch["tokens", "id"].cpu().numpy()
    rows = [row[:length] for row, length in zip(ids, batch["length"].tolist(), strict=True)]
    units: dict[int, list[int]] = {}
    keys = batch[unit].tolist()
    for i in sorted(range(len(rows)), key=lambda i: rows[i].tobytes() if shared else len(rows[i])):
        units.setdefault(keys[i], []).append(i)

    def fill(budget: float) -> tuple[list[list[int]], int]:
        plans: list[list[int]] = []
        used = total = 0
        for members in units.values():
            new = [rows[i] for i in members]
            if plans:
                if shared:
                    grown = used + _distinct([rows[plans[-1][-1]], *new]) - len(rows[plans[-1][-1]])
                else:
                    grown = (len(plans[-1]) + len(new)) * max(used // len(plans[-1]), *map(len, new))
                if grown <= token_budget and used < budget:
                    plans[-1] += members
                    total, used = total + grown - used, grown
                    continue
            plans.append(list(members))
            used = _distinct(new) if shared else len(new) * max(map(len, new))
            total += used
        return plans, total

    plans, total = fill(math.inf)
    if len(plans) > 1:  # The same number of passes, of even size, need less memory.
        plans = min(fill(total / len(plans))[0], plans, key=len)
    return [torch.tensor(plan) for plan in plans]


def micro_batches(
    batch: TensorDict, backbone: Backbone, token_budget: int | None = None, unit: str = "episode"
) -> Iterator[tuple[Tensor, TensorDict]]:
    """Each micro-batch's row numbers, and its rows without needless padding."""
    if len(batch):
        budget = token_budget or default_token_budget(backbone, batch)
        for rows in plan_micro_batches(batch, budget, unit=unit, shared=backbone.fast):
            yield rows, trim(batch[rows])


def _distinct(rows: list[Ids]) -> int:
    """The number of distinct tokens if the rows are sorted; never less than it otherwise."""
    return sum(map(len, rows)) - sum(map(common_prefix, rows, rows[1:]))
