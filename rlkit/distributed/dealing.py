"""Which rank works on which rows of a batch."""

from __future__ import annotations

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.distributed import ranks


def own_rows(batch: TensorDict, unit: str) -> Tensor:
    """This rank's row numbers: whole groups if there are enough of them, and otherwise whole values of ``unit``."""
    key = "group" if len(batch["group"].unique()) >= ranks.count() else unit
    return (balance(batch[key].cpu(), batch["length"].cpu(), ranks.count()) == ranks.index()).nonzero()[:, 0]


def balance(ids: Tensor, tokens: Tensor, count: int) -> Tensor:
    """The rank of each row. Rows of one id stay together; the largest sets go first, each to the emptiest rank."""
    distinct, index = ids.unique(return_inverse=True)
    sizes = torch.zeros_like(distinct).index_add(0, index, tokens)
    loads, owners = [0] * count, torch.zeros_like(distinct)
    for i in sizes.argsort(descending=True, stable=True).tolist():
        owners[i] = owner = loads.index(min(loads))
        loads[owner] += int(sizes[i])
    return owners[index]


def common_sections(sizes: list[list[int]]) -> list[tuple[list[int], int]]:
    """Sharded layers need every rank to compute a trunk at the same moment, and to use it for as many passes.

    ``sizes`` has, for each rank, the number of passes under each of its trunks, or 1 for a pass without. Each
    section that is returned names
    a trunk for each rank, and how many of its passes to take. The passes that are left over get no trunk.
    """
    left, sections = [own.copy() for own in sizes], []
    while (count := min(max(own, default=0) for own in left)) > 1:
        chosen = [own.index(max(own)) for own in left]
        for own, trunk in zip(left, chosen, strict=True):
            own[trunk] -= count
        sections.append((chosen, count))
    return sections
