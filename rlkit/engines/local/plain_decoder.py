"""Decodes any causal LM, through its own ``generate`` and its own cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from rlkit.engines.engine import Request, Stream
from rlkit.engines.local.sampler import draw, settings_of
from rlkit.engines.local.snapshot import Snapshot
from rlkit.models.vision.plain import plain_arguments


class PlainDecoder:
    """Answers prompts of one length at a time: padding would leak into a recurrent state. With pictures, equal ones."""

    def __init__(self, snapshot: Snapshot, max_rows: int, stop_reason: Callable[[Request, Sequence[int]], str]) -> None:
        self.snapshot, self.max_rows, self.stop_reason = snapshot, max_rows, stop_reason

    def check(self, request: Request) -> None:
        """Any request fits: the cache is the model's own."""

    def advance(self, waiting: dict[Request, None], version: int) -> Iterator[tuple[Stream, list[int], list[float]]]:
        """Take the first waiting request and its like, and yield all their tokens."""
        if not waiting:
            return
        first = next(iter(waiting))
        alike = [r for r in waiting if (len(r.prompt), r.max_tokens) == (len(first.prompt), first.max_tokens)]
        alike = [r for r in alike if not (r.media or first.media) or np.array_equal(r.input.key, first.input.key)]
        streams = [Stream(request) for request in alike[: self.max_rows]]
        device, dtype = self.snapshot.device, self.snapshot.dtype
        settings, cut = settings_of(streams, first.max_tokens)
        settings = settings.to(device)
        log_probs: list[Tensor] = []

        def force_our_draw(_: Tensor, logits: Tensor) -> Tensor:
            token, log_prob = draw(logits.float().clone(), settings[[0, 1, 2, 3 + len(log_probs)]], cut)
            log_probs.append(log_prob)
            return torch.full_like(logits, -torch.inf).scatter_(1, token[:, None], 0.0)

        def have_stopped(ids: Tensor, *_: object, **__: object) -> Tensor:
            drawn = ids[:, len(first.prompt) :].tolist()
            reasons = [self.stop_reason(stream.request, row) for stream, row in zip(streams, drawn, strict=True)]
            return torch.tensor([bool(reason) for reason in reasons], device=device)

        prompts = torch.tensor([list(stream.request.prompt) for stream in streams], device=device)
        with (
            torch.autocast(device.type, dtype, enabled=dtype != torch.float32),
            plain_arguments(self.snapshot.model, self.snapshot.tower.processor, first.input, prompts) as given,
        ):
            output = self.snapshot.model.generate(
                **given,
                attention_mask=torch.ones_like(prompts),
                max_new_tokens=first.max_tokens,
                do_sample=False,
                logits_processor=[force_our_draw],
                stopping_criteria=[have_stopped],
            )
        for stream in streams:
            del waiting[stream.request]
        drawn = output[:, prompts.shape[1] :]
        yield from zip(streams, drawn.tolist(), torch.stack(log_probs, 1)[:, : drawn.shape[1]].tolist(), strict=True)

    def retire(self, requests: set[Request]) -> None:
        """Nothing outlives ``advance``."""

    def rest(self) -> None:
        """Nothing outlives ``advance``."""
