"""Rows that go through a stock ``transformers`` model together, a token at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from rlkit.chat import Processor
from rlkit.model_input import ModelInput
from rlkit.models.forward import probe
from rlkit.models.vision.plain import plain_arguments


class Method(NamedTuple):
    """How a model can be decoded.

    Attributes:
        pads: Prompts are padded on the left. Otherwise all start together, and a longer one reads the rest of itself
            while the shorter ones sample.
        caches: The model keeps a cache. Otherwise each step reads the whole rows.
    """

    pads: bool
    caches: bool


class Cohort:
    """Call ``logits`` and ``append`` in turn. If the prompts have pictures, they are all the same.

    Attributes:
        padding: How many tokens stand before each prompt.
    """

    def __init__(
        self, model: Any, prompts: Sequence[ModelInput], method: Method, processor: Processor | None = None
    ) -> None:
        self._model, self._first, self._processor, self._caches = model, prompts[0], processor, method.caches
        width = (max if method.pads else min)(len(prompt.ids) for prompt in prompts)
        self.padding = [max(width - len(prompt.ids), 0) for prompt in prompts]
        self._prompts = [[0] * pad + list(prompt.ids) for pad, prompt in zip(self.padding, prompts, strict=True)]
        self._ids = torch.tensor([prompt[:width] for prompt in self._prompts], device=model.device)
        self._state: dict[str, Any] | None = None

    def has_read(self, row: int) -> bool:
        """Whether the row's prompt is over, so that its logits are to be sampled from."""
        return len(self._prompts[row]) <= self._ids.shape[1]

    def logits(self) -> Tensor:
        """``[rows, vocabulary]``, after the last tokens."""
        model, ids = self._model, self._ids
        if self._state is not None:
            output = model(**model.prepare_inputs_for_generation(ids, next_sequence_length=1, **self._state))
        else:
            row = self._first.extended(ids[0, len(self._first.ids) :].tolist())
            with plain_arguments(model, self._processor, row, ids) as given:
                if not self._caches:
                    return model(**given, use_cache=False).logits[:, -1]
                mask = torch.arange(ids.shape[1]) >= torch.tensor(self.padding)[:, None]
                first, self._state = model.generate(
                    **given, attention_mask=mask.to(ids), max_new_tokens=1, custom_generate=_prepared
                )
                output = model(**model.prepare_inputs_for_generation(first, is_first_iteration=True, **self._state))
        self._state = model._update_model_kwargs_for_generation(output, self._state)
        return output.logits[:, -1]

    def append(self, drawn: Mapping[int, int]) -> None:
        """The tokens of the rows that sampled."""
        place = self._ids.shape[1]
        tokens = [[drawn.get(row, 0) if self.has_read(row) else own[place]] for row, own in enumerate(self._prompts)]
        self._ids = torch.cat([self._ids, self._ids.new_tensor(tokens)], 1)


def _prepared(
    model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **state: Any
) -> tuple[Tensor, dict[str, Any]]:
    """In the place of the loop of ``generate``, which has by now made the model's cache and positions."""
    return input_ids, state


@torch.no_grad()
def find_method(model: Any) -> Method:
    """The fastest method that gives the logits of the model's plain forward pass, found by trying."""
    view = probe.with_short_limits(probe.in_float32(model, model, checkpointing=False))
    view.generation_config = GenerationConfig()
    rows, lengths, steps = np.tile(probe.ROWS, 2), (5, 2), 5  # Both rows outgrow the shortened windows.
    expected = view(input_ids=torch.tensor(rows, device=model.device), use_cache=False).logits
    for method in (Method(pads=True, caches=True), Method(pads=False, caches=True)):
        cohort = Cohort(view, [ModelInput(row[:n].tolist()) for row, n in zip(rows, lengths, strict=True)], method)
        places = torch.tensor(lengths if method.pads else [min(lengths)] * 2)
        with contextlib.suppress(*probe.FAILURES):
            for step in range(steps + 1):
                if not probe.close(cohort.logits(), expected[[0, 1], places + step - 1]):
                    break
                if step == steps:
                    return method
                cohort.append(dict(enumerate(rows[[0, 1], places + step].tolist())))
    return Method(pads=False, caches=False)
