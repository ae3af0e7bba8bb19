"""What the external engines share: requests that are interrupted for an update, and a check after it."""

from __future__ import annotations

import uuid
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rlkit.distributed import ranks
from rlkit.engines.engine import Engine, Finished, Request, Stream, Top
from rlkit.engines.external.check import WeightCheck
from rlkit.errors import InputError
from rlkit.model_input import ModelInput
from rlkit.models import Policy


@dataclass(eq=False)
class Attempt:
    """The part of a request that one version of the weights answers.

    Attributes:
        place: Which of the engine's ``places`` answers it.
        before: The tokens that earlier attempts drew.
        handle: What the subclass needs to cancel it.
        experts: Pieces of the routers' choices, in the engine's own form, if it reports them.
    """

    stream: Stream
    place: int
    before: Sequence[int] = ()
    handle: Any = None
    experts: Sequence[Any] = ()


Tokens = tuple[Attempt, Sequence[int], Sequence[float], Sequence[Top]]
"""New tokens of an attempt, their log-probs, and the likeliest tokens if those were asked for."""


class ExternalEngine(Engine):
    """A sync cancels what is running. The next step asks for the rest, with the tokens so far in the prompt.

    So a sync waits for no request, no cache outlives its weights, and each token's version is exact.
    Under ``torchrun``, all ranks make their engines together, and sync them together.

    Args:
        places: What errors call each copy of the model.
        float32: Whether all of them compute in fp32.

    Attributes:
        stamp: Names the weights that were sent last. It salts the prefix cache, which hides all older entries.
    """

    temperatures = (0.01, 2.0)
    """What it takes beside 0. vLLM refuses more, and raises less without a word."""
    takes_pictures = False
    reports_top = False

    def __init__(self, policy: Policy, places: Sequence[str], float32: bool) -> None:
        super().__init__(policy)
        self.places, self.stamp = places, ""
        self._check = WeightCheck(policy, float32 and policy.dtype == torch.float32)
        self._vocabulary = policy.causal_lm.config.get_text_config().vocab_size
        self._waiting: dict[Request, Attempt] = {}
        self._running: dict[Request, Attempt] = {}
        self._finished: dict[Request, Stream] = {}

    def abort(self, request: Request) -> None:
        self._waiting.pop(request, None)
        self._finished.pop(request, None)
        if attempt := self._running.pop(request, None):
            self._cancel(attempt)

    def close(self) -> None:
        for request in [*self._waiting, *self._running, *self._finished]:
            self.abort(request)

    def _add(self, request: Request) -> None:
        (low, high), temperature = self.temperatures, request.sampling.temperature
        if temperature and not low <= temperature <= high:
            raise InputError(f"{self.places[0]} takes a temperature of 0, or {low:g} to {high:g}, not {temperature}.")
        if request.media and not self.takes_pictures:
            raise InputError(f"{self.places[0]} takes no pictures from rlkit. Use --engine local, vllm or vllm-server.")
        if request.sampling.top_log_probs and not self.reports_top:
            raise InputError(f"{self.places[0]} gives rlkit no top_log_probs. Use --engine local or vllm.")
        self._check.see(request)
        self._waiting[request] = Attempt(Stream(request), self._route(request))

    def _step(self) -> Finished:
        assert self.version is not None, "call sync() before step() on an engine that does not follow its policy"
        for request in list(self._waiting):
            self._running[request] = attempt = self._waiting.pop(request)
            self._start(attempt)
        if self._running:
            self._record(self._poll(), self.version)
        finished, self._finished = self._finished, {}
        return [(request, stream.generation) for request, stream in finished.items()]

    def sync(self) -> None:
        if self.version not in (None, self.policy.version):
            self._record(self._unreported(), self.version)
        super().sync()

    def _load_weights(self) -> None:
        interrupted, self._running = self._running, {}
        resumed = {
            r: Attempt(attempt.stream, attempt.place, attempt.stream.generation.ids.copy())
            for r, attempt in interrupted.items()
        }
        self._waiting = resumed | self._waiting
        for attempt in interrupted.values():
            self._cancel(attempt)
        self.stamp = ranks.on_first(lambda: f"rlkit-{uuid.uuid4().hex}")  # Also waits for all ranks to cancel.
        self._send_weights()
        probes = [Attempt(Stream(self._check.request(self.context_length)), place) for place in range(len(self.places))]
        ranks.on_each(lambda: self._answer(probes))
        self._check({self.places[attempt.place]: attempt.stream for attempt in probes})

    def _answer(self, probes: Sequence[Attempt]) -> None:
        try:
            for attempt in probes:
                self._running[attempt.stream.request] = attempt
                self._start(attempt)
            while self._running:
                self._record(self._poll(), self.policy.version)
        finally:
            for attempt in probes:
                self.abort(attempt.stream.request)

    def _record(self, news: Iterable[Tokens], version: int) -> None:
        """rlkit decides where a request ends, so that it does so alike on every engine."""
        for attempt, ids, log_probs, top in news:
            request = attempt.stream.request
            if self._running.get(request) is not attempt:
                continue
            # A greedy token is certain. The product keeps a NaN, which is reported.
            log_probs = [log_prob * (request.sampling.temperature > 0) for log_prob in log_probs]
            if self._extend(attempt.stream, ids, log_probs, top, version):
                self.abort(request)
                self._finished[request] = attempt.stream

    def _remainder(self, stream: Stream, drawn: Sequence[int]) -> tuple[ModelInput, dict[str, Any]]:
        """The prompt and the settings, under vLLM's names, that go on after ``drawn``."""
        request, sampling = stream.request, stream.request.sampling
        stops = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else self.end_tokens)}
        return ModelInput([*map(int, request.prompt), *drawn], request.media), {
            "max_tokens": request.max_tokens - len(drawn),
            "seed": int(stream.uniforms[len(drawn)] * 2**53),  # A seed used again would repeat its first draws.
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "stop_token_ids": sorted(token for token in stops if 0 <= token < self._vocabulary),
            "ignore_eos": sampling.ignore_eos,
            # A server fills in what is missing from the model's generation_config.json.
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
        }

    def _route(self, request: Request) -> int:
        return 0

    @abstractmethod
    def _start(self, attempt: Attempt) -> None: ...

    @abstractmethod
    def _cancel(self, attempt: Attempt) -> None:
        """The attempt may have ended already."""

    @abstractmethod
    def _poll(self) -> Iterable[Tokens]:
        """Work or wait for a short while."""

    @abstractmethod
    def _unreported(self) -> Iterable[Tokens]:
        """The tokens that are drawn and that ``_poll`` has not given yet."""

    @abstractmethod
    def _send_weights(self) -> None:
        """Called with nothing running, on any rank."""
