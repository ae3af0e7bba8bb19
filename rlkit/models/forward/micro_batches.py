"""Splits a batch into forward passes that fit in memory and keep shared prefixes together."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.data import trim
from rlkit.data.media import row_keys
from rlkit.distributed.sharding import own_bytes
from rlkit.models import footprint
from rlkit.models.forward.backbone import Backbone, needed_lengths
from rlkit.models.forward.tree import Ids, common_prefix
from rlkit.models.machine import total_memory

_PASS_COST = 1 / 8
"""What a pass costs apart from its tokens, as a share of the token budget."""


class MicroBatch(NamedTuple):
    """One pass.

    Attributes:
        rows: Its row numbers; ``None`` for a pass that only keeps a rank in step with the others.
        batch: Those rows, without needless padding.
        trunk: A prefix of all its rows' keys that its neighbours with the same one can compute once between them.
    """

    rows: Tensor | None
    batch: TensorDict
    trunk: tuple[int, ...] = ()


def micro_batches(
    batch: TensorDict,
    backbone: Backbone,
    token_budget: int | None = None,
    unit: str | None = None,
    trunks: bool = False,
) -> Iterator[MicroBatch]:
    """The passes that ``plan_micro_batches`` makes of a batch; with ``trunks``, those that ``plan_trunks`` finds."""
    if not len(batch):
        return
    shared = backbone.takes_tree(batch)
    trunks = trunks and shared
    budget = token_budget or default_token_budget(backbone, batch, trunks)
    plans = plan_micro_batches(batch, budget, unit=unit, shared=shared)
    prefixes = plan_trunks(batch, plans, budget) if trunks else [()] * len(plans)
    for plan, prefix in zip(plans, prefixes, strict=True):
        rows = torch.tensor(plan)
        yield MicroBatch(rows, trim(batch[rows]), prefix)


def default_token_budget(backbone: Backbone, batch: TensorDict, trunks: bool) -> int:
    """Enough tokens for full speed and to repay a shared prefix, within the memory that the weights leave."""
    body, routers = backbone.body, backbone.routers
    config = body.config.get_text_config()
    per_layer = footprint.layer_bytes(backbone.weights.model, backbone.dtype, routers.k if routers else 1)
    if backbone.cache_shape:  # A scan keeps a state in fp32 for each chunk of tokens, and as much again of its inputs.
        states = sum(math.prod(shape.state) for shape in backbone.cache_shape.states.values())
        per_layer += states // (8 * config.num_hidden_layers)
    recomputes = any(getattr(module, "gradient_checkpointing", False) for module in body.modules())
    per_token = footprint.token_bytes(config, per_layer, recomputes)
    prefix = int(batch["length"].max()) * (1 if trunks else 2)
    # A trained weight has a gradient and two moments.
    held = sum(own_bytes(w) * (4 if w.requires_grad else 1) for w in backbone.weights.model.parameters())
    return footprint.token_budget(body.device.type, backbone.dtype, prefix, total_memory(body.device), held, per_token)


def plan_micro_batches(
    batch: TensorDict, token_budget: int, *, unit: str | None = None, shared: bool = True
) -> list[list[int]]:
    """The row numbers of each micro-batch.

    Args:
        batch: The rows.
        token_budget: The most tokens to hold in one pass. A unit that is larger gets a pass to itself.
        unit: Rows with the same value of this key stay together. Without one, any rows may part.
        shared: Whether a common prefix counts once. If not, padding counts.
    """
    rows = [row[:length] for row, length in zip(row_keys(batch), batch["length"].tolist(), strict=True)]
    members: dict[int, list[int]] = {}
    keys = batch[unit].tolist() if unit else range(len(rows))
    for i in sorted(range(len(rows)), key=lambda i: rows[i].tobytes() if shared else len(rows[i])):
        members.setdefault(keys[i], []).append(i)
    units = list(members.values())
    cut = _cut_where_little_is_shared if shared else _cut_padded
    ends = list(cut([[rows[i] for i in own] for own in units], token_budget))
    return [[i for own in units[start:end] for i in own] for start, end in itertools.pairwise([0, *ends])]


def _cut_where_little_is_shared(units: list[list[Ids]], budget: int) -> Iterator[int]:
    """End each pass where it wastes least for each of its tokens. The next computes again what spans the cut."""
    spanning = np.array([0, *(common_prefix(a[-1], b[0]) for a, b in itertools.pairwise(units)), 0])
    sizes = np.array([sum(map(len, rows)) - sum(map(common_prefix, rows, rows[1:])) for rows in units])
    before = np.concatenate([[0], np.cumsum(sizes - spanning[:-1])])
    start = 0
    while start < len(units):
        last = np.searchsorted(before, before[start] + budget - spanning[start], side="right") - 1
        ends = np.arange(max(last, start + 1), start, -1)
        waste = (_PASS_COST * budget + spanning[ends]) / (before[ends] - before[start] + 1)
        yield (start := int(ends[waste.argmin()]))


def _cut_padded(units: list[list[Ids]], budget: int) -> Iterator[int]:
    count = width = 0
    for i, rows in enumerate(units):
        if count and (count + len(rows)) * max(width, *map(len, rows)) > budget:
            yield i
            count = width = 0
        count, width = count + len(rows), max(width, *map(len, rows))
    yield len(units)


def plan_trunks(batch: TensorDict, plans: list[list[int]], token_budget: int) -> list[tuple[int, ...]]:
    """For each micro-batch, the prefix that it shares with its neighbours, if that saves more than a pass costs."""
    ids, lengths = row_keys(batch), needed_lengths(batch) - 1
    sections: list[tuple[Ids, int]] = []
    for plan in plans:
        first = ids[plan[0]]
        own = first[: min(common_prefix(first, ids[i, : lengths[i]]) for i in plan)]
        if len(own) and own[-1] == first[len(own)] < 0:  # A picture is never cut: its tokens may see ahead.
            own = own[: (own == own[-1]).argmax()]
        prefix, count = sections[-1] if sections else (own[:0], 1)
        common = common_prefix(prefix, own)
        if common * count > len(prefix) * (count - 1) and common > len(own) // 2:
            sections[-1] = prefix[:common], count + 1
        else:
            sections.append((own, 1))
    trunks: list[tuple[int, ...]] = []
    for prefix, count in sections:
        trunks += [tuple(prefix.tolist()) if len(prefix) * (count - 1) > _PASS_COST * token_budget else ()] * count
    return trunks
