"""Deals a batch's passes out to the ranks, and puts their scores together again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit import ranks
from rlkit.data import trim
from rlkit.errors import InputError
from rlkit.models.backbone import Backbone
from rlkit.models.micro_batches import MicroBatch, micro_batches
from rlkit.models.sharding import add_over_ranks, is_sharded


def own_passes(
    batch: TensorDict, backbone: Backbone, token_budget: int | None = None, unit: str = "episode", learns: bool = False
) -> Iterator[MicroBatch]:
    """As ``micro_batches``; for a sharded model, this rank's share of them.

    Every rank gets as many. Those that only make up the number have ``None`` for their rows, and must not count.
    If the passes are to learn, those of a model that is not sharded get trunks.
    """
    if not is_sharded(backbone) or not len(batch):
        yield from micro_batches(
            batch, backbone, token_budget, unit, trunks=learns and backbone.cache_shape is not None
        )
        return
    if backbone.rope_limit and batch["length"].max() > backbone.rope_limit:  # Each row would be a pass of its own.
        raise InputError(f"On several ranks, this model's rows may have at most {backbone.rope_limit} tokens.")
    key = "group" if len(batch["group"].unique()) >= ranks.count() else unit
    own = (balance(batch[key].cpu(), batch["length"].cpu(), ranks.count()) == ranks.index()).nonzero()[:, 0]
    passes = list(micro_batches(batch[own], backbone, token_budget, unit)) if len(own) else []
    missing = max(ranks.gather(len(passes))) - len(passes)
    yield from (MicroBatch(own[rows], part) for rows, part, _ in passes)
    yield from [MicroBatch(None, trim(batch[batch[unit] == batch[unit][batch["length"].argmin()]]))] * missing


def score_rows(
    score: Callable[[TensorDict], Sequence[Tensor]],
    batch: TensorDict,
    backbone: Backbone,
    token_budget: int | None = None,
    outputs: int = 1,
) -> Tensor:
    """``[outputs, N, T]`` on the batch's device: ``score`` of each micro-batch, whichever rank computed it."""
    result = torch.zeros(outputs, *batch["tokens", "id"].shape)
    for rows, part, _ in own_passes(batch, backbone, token_budget):
        values = torch.stack([output.cpu() for output in score(part)])
        if rows is not None:
            result[:, rows, : values.shape[2]] = values
    if is_sharded(backbone):
        add_over_ranks([result])
    return result.to(batch["tokens", "id"].device)


def balance(ids: Tensor, tokens: Tensor, count: int) -> Tensor:
    """The rank of each row. Rows of one id stay together; the largest sets go first, each to the emptiest rank."""
    distinct, index = ids.unique(return_inverse=True)
    sizes = torch.zeros_like(distinct).index_add(0, index, tokens)
    loads, owners = [0] * count, torch.zeros_like(distinct)
    for i in sizes.argsort(descending=True, stable=True).tolist():
        owners[i] = owner = loads.index(min(loads))
        loads[owner] += int(sizes[i])
    return owners[index]
