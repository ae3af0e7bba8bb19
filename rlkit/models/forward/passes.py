"""Runs a batch's passes, on this rank its share of them, and puts their scores together again."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.data import row_media, trim
from rlkit.distributed import ranks
from rlkit.distributed.dealing import own_rows
from rlkit.distributed.sharding import add_over_ranks, is_sharded
from rlkit.errors import InputError
from rlkit.models.forward.backbone import Backbone
from rlkit.models.forward.micro_batches import MicroBatch, micro_batches

Work = Callable[[Tensor | None, TensorDict], None]


def own_passes(
    batch: TensorDict,
    backbone: Backbone,
    token_budget: int | None = None,
    unit: str | None = None,
    learns: bool = False,
) -> Iterator[MicroBatch]:
    """As ``micro_batches``; for a sharded model, this rank's share of them.

    Every rank gets as many. Those that only make up the number have ``None`` for their rows, and must not count.
    If the passes are to learn, those of a model that is not sharded get trunks.
    """
    if not is_sharded(backbone) or not len(batch):
        yield from micro_batches(batch, backbone, token_budget, unit, trunks=learns and backbone.takes_trunks)
        return
    if backbone.rope_limit and batch["length"].max() > backbone.rope_limit:  # Each row would be a pass of its own.
        raise InputError(f"On several ranks, this model's rows may have at most {backbone.rope_limit} tokens.")
    if any(row_media(batch)) and not backbone.takes_tree(batch):
        raise InputError("This model reads pictures on the plain path, a row at a time. That needs a single rank.")
    own = own_rows(batch, unit or "episode")
    passes = list(micro_batches(batch[own], backbone, token_budget, unit)) if len(own) else []
    missing = max(ranks.gather(len(passes))) - len(passes)
    yield from (MicroBatch(own[rows], part) for rows, part, _ in passes)
    keys = batch[unit] if unit else torch.arange(len(batch))
    yield from [MicroBatch(None, trim(batch[keys == keys[batch["length"].argmin()]]))] * missing


def for_each_pass(
    work: Work,
    batch: TensorDict,
    backbones: Sequence[Backbone],
    token_budget: int | None = None,
    unit: str | None = None,
    learns: Tensor | None = None,
) -> None:
    """Call ``work`` with the row numbers and the rows of each of ``own_passes``, which the first backbone plans.

    The rows where ``learns`` ``[N]`` is true get passes of their own, with trunks. The others have no gradient.
    In bfloat16, a row's scores depend on its pass in the last bits. With the same arguments they are the same,
    whether gradients are on or off.
    """
    learns = torch.zeros(len(batch), dtype=torch.bool) if learns is None else learns.cpu()
    with contextlib.ExitStack() as rounded:
        for backbone in backbones:
            rounded.enter_context(backbone.weights.kept())
            rounded.enter_context(backbone.holding_pictures())
        for learning in (True, False):
            if not len(numbers := (learns == learning).nonzero()[:, 0]):
                continue
            chosen = batch if len(numbers) == len(batch) else batch[numbers]
            with torch.set_grad_enabled(learning and torch.is_grad_enabled()), contextlib.ExitStack() as stack:
                for backbone in backbones:
                    stack.enter_context(backbone.holding_pictures())
                _run(work, list(own_passes(chosen, backbones[0], token_budget, unit, learning)), numbers, backbones)


def _run(work: Work, passes: list[MicroBatch], numbers: Tensor, backbones: Sequence[Backbone]) -> None:
    """A trunk's backward pass follows its last micro-batch. A trained vision tower's follows a picture's last trunk."""

    def pictures(some: Sequence[MicroBatch]) -> Counter[bytes]:
        return Counter(medium.digest for one in some for media in row_media(one.batch) for medium in media)

    needed = pictures(passes)
    for trunk, alike in itertools.groupby(passes, lambda micro_batch: micro_batch.trunk):
        for section in [list(alike)] if trunk else [[one] for one in alike]:
            with contextlib.ExitStack() as stack:
                for backbone in backbones:
                    stack.enter_context(backbone.accumulate(trunk))
                for rows, part, _ in section:
                    work(None if rows is None else numbers[rows], part)
            needed -= pictures(section)
            for backbone in backbones:
                backbone.tower.finish(needed)


@torch.no_grad()
def score_rows(
    score: Callable[[TensorDict], Sequence[Tensor]],
    batch: TensorDict,
    backbone: Backbone,
    token_budget: int | None = None,
    outputs: int = 1,
    unit: str | None = None,
    learns: Tensor | None = None,
) -> Tensor:
    """``[outputs, N, T]`` on the batch's device: ``score`` of each micro-batch, whichever rank computed it."""
    result = torch.zeros(outputs, *batch["tokens", "id"].shape)

    def work(rows: Tensor | None, part: TensorDict) -> None:
        values = torch.stack([output.cpu() for output in score(part)])
        if rows is not None:
            result[:, rows, : values.shape[2]] = values

    for_each_pass(work, batch, [backbone], token_budget, unit, learns)
    if is_sharded(backbone):
        add_over_ranks([result])
    return result.to(batch["tokens", "id"].device)
