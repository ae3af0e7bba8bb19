"""Runs a batch's passes, on this rank its share of them, and puts their scores together again."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.data import row_media, trim
from rlkit.distributed import ranks
from rlkit.distributed.dealing import common_sections, own_rows
from rlkit.distributed.sharding import add_over_ranks, is_sharded
from rlkit.errors import InputError
from rlkit.models.forward.backbone import Backbone
from rlkit.models.forward.micro_batches import MicroBatch, micro_batches

Work = Callable[[Tensor | None, TensorDict], None]
Section = list[MicroBatch]
"""The passes under one trunk, or one pass without."""


def own_sections(
    batch: TensorDict,
    backbone: Backbone,
    token_budget: int | None = None,
    unit: str | None = None,
    learns: bool = False,
) -> list[Section]:
    """The ``micro_batches``, with trunks if they are to learn; for a sharded model, this rank's share of them.

    Every rank then gets sections of the same sizes. Passes that only make up the number have ``None`` for their rows,
    and must not count.
    """
    trunks = learns and backbone.takes_trunks
    if not is_sharded(backbone) or not len(batch):
        return _sections(micro_batches(batch, backbone, token_budget, unit, trunks))
    if backbone.rope_limit and batch["length"].max() > backbone.rope_limit:  # Each row would be a pass of its own.
        raise InputError(f"On several ranks, this model's rows may have at most {backbone.rope_limit} tokens.")
    if any(row_media(batch)) and not backbone.takes_tree(batch):
        raise InputError("This model reads pictures on the plain path, a row at a time. That needs a single rank.")
    own = own_rows(batch, unit or "episode")
    passes = micro_batches(batch[own], backbone, token_budget, unit, trunks) if len(own) else ()
    planned = _sections(one._replace(rows=own[one.rows]) for one in passes)
    sizes = ranks.gather([len(section) for section in planned])
    sections = [
        [planned[chosen[ranks.index()]].pop(0) for _ in range(count)] for chosen, count in common_sections(sizes)
    ]
    sections += [[one._replace(trunk=())] for section in planned for one in section]
    keys = batch[unit] if unit else torch.arange(len(batch))
    filler = MicroBatch(None, trim(batch[keys == keys[batch["length"].argmin()]]))
    return sections + [[filler]] * (max(map(sum, sizes)) - sum(sizes[ranks.index()]))


def _sections(passes: Iterable[MicroBatch]) -> list[Section]:
    runs = (list(alike) for _, alike in itertools.groupby(passes, lambda one: one.trunk))
    return [section for run in runs for section in ([run] if run[0].trunk else [[one] for one in run])]


def for_each_pass(
    work: Work,
    batch: TensorDict,
    backbones: Sequence[Backbone],
    token_budget: int | None = None,
    unit: str | None = None,
    learns: Tensor | None = None,
) -> None:
    """Call ``work`` with the row numbers and the rows of each pass in ``own_sections``, which the first backbone plans.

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
                _run(work, own_sections(chosen, backbones[0], token_budget, unit, learning), numbers, backbones)


def _run(work: Work, sections: list[Section], numbers: Tensor, backbones: Sequence[Backbone]) -> None:
    """A trunk's backward pass follows its last micro-batch. A trained vision tower's follows a picture's last trunk."""

    def pictures(some: Sequence[MicroBatch]) -> Counter[bytes]:
        return Counter(medium.digest for one in some for media in row_media(one.batch) for medium in media)

    needed = pictures([one for section in sections for one in section])
    for section in sections:
        with contextlib.ExitStack() as stack:
            for backbone in backbones:
                stack.enter_context(backbone.accumulate(section[0].trunk))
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
