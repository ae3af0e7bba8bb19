"""Sets of rows without their padding, as a buffer keeps them.

A pack has a batch's leaves. A token field is one flat tensor, and a column is a list.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.data.batch import Leaves, as_column, cat, leaves


def pack(batch: TensorDict, sets: Sequence[Sequence[int]]) -> list[Leaves]:
    """A pack for each set of row numbers. Each is a copy on the CPU, so that none keeps the batch alive."""
    order, lengths = torch.tensor([row for rows in sets for row in rows]), batch["length"].tolist()
    places = _places(order, batch["length"].cpu()[order], batch["tokens", "id"].shape[1])
    row_counts, token_counts = list(map(len, sets)), [sum(lengths[row] for row in rows) for rows in sets]
    cuts: Leaves = {}
    for key, leaf in leaves(batch).items():
        if not isinstance(leaf, Tensor):
            values = leaf.tolist()
            cuts[key] = [copy.deepcopy([values[row] for row in rows]) for rows in sets]
        elif key[0] == "tokens":
            cuts[key] = _cut(leaf.flatten(0, 1), places, token_counts)
        else:
            cuts[key] = _cut(leaf, order, row_counts)
    return [dict(zip(cuts, own, strict=True)) for own in zip(*cuts.values(), strict=True)]


def unpack(packs: Sequence[Leaves]) -> TensorDict:
    """One new batch. Packs with the same keys stay in their order."""
    alike: dict[frozenset[tuple[str, ...]], list[Leaves]] = {}
    for one in packs:
        alike.setdefault(frozenset(one), []).append(one)
    batches = [_unpack_alike(some) for some in alike.values()]
    return batches[0] if len(batches) == 1 else cat(batches)


def _unpack_alike(packs: Sequence[Leaves]) -> TensorDict:
    length = torch.cat([one["length",] for one in packs])
    shape = len(length), int(length.max())
    batch, places = TensorDict(batch_size=shape[:1]), _places(torch.arange(shape[0]), length, shape[1])
    for key, example in packs[0].items():
        if not isinstance(example, Tensor):
            batch[key] = as_column(value for one in packs for value in copy.deepcopy(one[key]))
            continue
        values = torch.cat([one[key] for one in packs])
        if key[0] == "tokens":
            padded = values.new_zeros(shape[0] * shape[1], *values.shape[1:])
            values = padded.index_copy_(0, places, values).unflatten(0, shape)
        batch[key] = values
    return batch


def _places(rows: Tensor, length: Tensor, width: int) -> Tensor:
    """Where the tokens of ``rows`` stand in a flattened ``[N, width]`` field."""
    offsets = (rows * width - (length.cumsum(0) - length)).repeat_interleave(length)
    return offsets + torch.arange(len(offsets))


def _cut(values: Tensor, index: Tensor, sizes: list[int]) -> list[Tensor]:
    return [piece.clone() for piece in values.detach().cpu().index_select(0, index).split(sizes)]
