"""The pictures of a batch's rows."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensordict import TensorDict

from rlkit.data.batch import MEDIA, column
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
    ids, media = batch["tokens", "id"].cpu().numpy(), row_media(batch)
    return np.stack([ModelInput(*row).key for row in zip(ids, media, strict=True)]) if any(media) else ids


def row_inputs(batch: TensorDict) -> list[ModelInput]:
    """Each row, without its padding, as the model's input."""
    rows = zip(batch["tokens", "id"].tolist(), batch["length"].tolist(), row_media(batch), strict=True)
    return [ModelInput(ids[:length], media) for ids, length, media in rows]
