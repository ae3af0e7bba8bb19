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
