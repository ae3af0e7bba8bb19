"""A row with pictures, as the arguments of plain ``transformers``."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.chat import Processor
from rlkit.model_input import ModelInput


def text_token(processor: Processor) -> int:
    """Any token of plain text."""
    return processor.tokenizer.encode(".", add_special_tokens=False)[-1]


def arguments(processor: Processor, row: ModelInput, device: torch.device, copies: int = 1) -> dict[str, Any]:
    """For a batch of so many copies of ``row``."""
    given = processor.inputs(row) | {"input_ids": torch.from_numpy(np.array([row.ids], np.int64))}
    return {
        name: torch.cat([x.to(device)] * copies) if isinstance(x, Tensor) else x * copies for name, x in given.items()
    }


@contextlib.contextmanager
def plain_arguments(model: Any, processor: Processor | None, row: ModelInput, ids: Tensor) -> Iterator[dict[str, Any]]:
    """For a call of ``model``, a twin, on ``ids``. If their first ``row`` has pictures, all are copies of it.

    A placeholder that the model has sampled is text. ``transformers`` would look for its picture, so it is hidden from
    all but the embeddings.
    """
    if processor is None or not row.media:
        yield {"input_ids": ids}
        return
    given, table = arguments(processor, row, ids.device, len(ids)), model.get_input_embeddings()
    stray = torch.from_numpy(row.key >= 0).to(ids.device) & (ids[0] == processor.placeholder)
    ids, embed = given["input_ids"].masked_fill_(stray, text_token(processor)), table.forward
    table.forward = lambda x: embed(x.masked_fill(stray, processor.placeholder) if x.shape == ids.shape else x)
    try:
        yield given
    finally:
        table.forward = embed
