"""Decodes any causal LM, through its own forward pass and its own cache."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from rlkit.engines.engine import Request, Stream
from rlkit.engines.local.cohort import Cohort, Method
from rlkit.engines.local.sampler import NewTokens, draw, place_of_draws, settings_of
from rlkit.engines.local.snapshot import Snapshot


class PlainDecoder:
    """Answers one cohort of requests at a time. Those that come meanwhile form the next."""

    def __init__(self, snapshot: Snapshot, method: Method, max_rows: int, context_length: int | None) -> None:
        self.snapshot, self.method, self.max_rows, self.context_length = snapshot, method, max_rows, context_length
        self._cohort: Cohort | None = None
        self._running: dict[int, Stream] = {}
        self._experts: list[torch.Tensor] = []

    def check(self, request: Request) -> None:
        """Any request fits: the cache is the model's own."""

    def advance(self, waiting: dict[Request, None], version: int) -> Iterator[NewTokens]:
        """Yield a token for each row that has read its prompt."""
        snapshot = self.snapshot
        if self._cohort is None and waiting:
            requests = self._alike(waiting)
            inputs = [request.input for request in requests]
            self._cohort = Cohort(snapshot.model, inputs, self.method, snapshot.tower.processor)
            self._running, self._experts = dict(enumerate(map(Stream, requests))), []
            for request in requests:
                del waiting[request]
        if (cohort := self._cohort) is None:
            return
        with torch.autocast(snapshot.device.type, snapshot.dtype, enabled=snapshot.dtype != torch.float32):
            logits = cohort.logits()
        if snapshot.recorder:
            chosen = snapshot.recorder.take().unflatten(0, (len(logits), -1))
            self._experts = [*self._experts, chosen] if self.method.caches else [chosen]
        ready = {row: stream for row, stream in self._running.items() if cohort.has_read(row)}
        tokens, log_probs, tops = [], [], []
        if ready:
            settings, counts = settings_of(list(ready.values()), 1)
            settings = settings.to(place_of_draws(logits.device))
            drawn = draw(logits[list(ready)].float(), settings, counts)
            tokens, log_probs, tops = drawn[0].tolist(), drawn[1].tolist(), list(drawn[2].cpu().numpy())
        cohort.append(dict(zip(ready, tokens, strict=True)))
        for stream, token, log_prob, top in zip(ready.values(), tokens, log_probs, tops, strict=True):
            yield stream, [token], [log_prob], [top]

    def retire(self, requests: set[Request]) -> None:
        """A row that has ended stays in its cohort, and reads padding."""
        for row, stream in list(self._running.items()):
            if stream.request in requests:
                del self._running[row]
                if self.snapshot.recorder and self._cohort and self._experts:
                    self._experts = [torch.cat(self._experts, 1)]
                    own = self._experts[0][row, self._cohort.padding[row] :]
                    stream.generation.experts = [self.snapshot.recorder.read(own)]
        if not self._running:
            self._cohort, self._experts = None, []

    def rest(self) -> None:
        """Nothing outlives a cohort."""

    def _alike(self, waiting: dict[Request, None]) -> list[Request]:
        """The first request, and those that gain from running beside it."""
        first, *others = waiting
        chosen, shortest, longest, most = [first], len(first.prompt), len(first.prompt), first.max_tokens
        for request in others:
            low, high = min(shortest, len(request.prompt)), max(longest, len(request.prompt))
            tokens = max(most, request.max_tokens)
            if first.media or request.media:
                fits = np.array_equal(request.input.key, first.input.key)
            else:  # Without padding, each token by which a prompt is longer costs a step.
                fits = self.method.pads or high - low <= tokens
            if fits and high + tokens <= (self.context_length or high + tokens) and len(chosen) < self.max_rows:
                chosen.append(request)
                shortest, longest, most = low, high, tokens
        return chosen
