"""The pictures of a batch's rows."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensordict import TensorDict

from rlkit.data.batch import EXPERTS, MEDIA, column
from rlkit.model_input import Media, ModelInput


def input_row(read: ModelInput, first_sampled: int) -> dict[str, Any]:
    """For ``from_rows``: a row whose tokens from ``first_sampled`` on are ``sampled``."""
    tokens = {"id": read.ids, "sampled": [i >= first_sampled for i in range(len(read.ids))]}
    return {"tokens": tokens} | ({MEDIA: read.media} if read.media else {})


def row_media(batch: TensorDict) -> list[tuple[Media, ...]]:
    """For each row, its pictures with their positions, in order."""
    if batch.get(MEDIA, None) is None:
        return [()] * len(batch)
    return [tuple(media or ()) for media in column(batch, MEDIA)]


def row_keys(batch: TensorDict) -> NDArray[np.int64]:
    """``[N, T]``: each row's ``ModelInput.key``, by which rows are found to share a prefix."""
    if any(row_media(batch)) or batch.get(EXPERTS, None) is not None:
        return np.stack([row.key for row in padded_inputs(batch)])
    return batch["tokens", "id"].cpu().numpy()


def padded_inputs(batch: TensorDict) -> list[ModelInput]:
    """Each row with any recorded experts, but for those of its pictures: a picture is shared whole or not at all."""
    ids, media, recorded = batch["tokens", "id"].cpu().numpy(), row_media(batch), batch.get(EXPERTS, None)
    if recorded is None:
        return [ModelInput(*row) for row in zip(ids, media, strict=True)]
    experts = recorded.to("cpu", copy=any(media)).numpy()
    for row, own in zip(experts, media, strict=True):
        for medium in own:
            row[medium.start : medium.stop] = 0
    return [ModelInput(*row) for row in zip(ids, media, experts, strict=True)]


def row_inputs(batch: TensorDict) -> list[ModelInput]:
    """Each row, without its padding, as the model's input."""
    rows = zip(batch["tokens", "id"].tolist(), batch["length"].tolist(), row_media(batch), strict=True)
    return [ModelInput(ids[:length], media) for ids, length, media in rows]
