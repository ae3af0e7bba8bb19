"""What every engine does: token ids in; token ids, log-probs and a stop reason out."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from rlkit.errors import InputError, RunError
from rlkit.model_input import Media, ModelInput
from rlkit.models import Policy


@dataclass(frozen=True)
class Sampling:
    """Sampling parameters. Only the EOS tokens are read from the model's ``generation_config.json``.

    Attributes:
        temperature: 0 is greedy.
        top_p: Keep the likeliest tokens that together reach this probability.
        top_k: Keep this many tokens; 0 keeps all.
        stop: Strings that end a turn. The token that completes one is kept.
        stop_token_ids: Tokens that end a turn, in addition to the model's EOS tokens.
        ignore_eos: Do not stop at the model's EOS tokens.
        top_log_probs: Also report this many of the likeliest tokens at each position. Servers do not.
    """

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    top_log_probs: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature must be 0 or more, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if self.top_k < 0:
            raise InputError(f"top_k must be 0 (no cut) or more, not {self.top_k}.")
        if not 0 <= self.top_log_probs <= 1024:
            raise InputError(f"top_log_probs must be from 0 to 1024, not {self.top_log_probs}.")
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        if "" in self.stop:
            raise InputError("A stop string cannot be empty.")

    @property
    def cuts(self) -> dict[str, float]:
        """``top_p`` and ``top_k``, where they cut the distribution: a row's ``sampling`` key."""
        return ({"top_p": self.top_p} if self.top_p < 1 else {}) | ({"top_k": self.top_k} if self.top_k else {})


@dataclass(frozen=True, eq=False)
class Request:
    """A request to generate one turn. The object itself identifies the request to the engine.

    Attributes:
        prompt: Token ids.
        max_tokens: The most tokens to draw, the stop token included.
        seed: The seed for this request's sampling; below ``2**63``.
        sampling: The sampling parameters.
        continues: A later request may extend this one, so its KV cache is worth keeping.
        media: The images that replace placeholder tokens in the prompt.
    """

    prompt: Sequence[int]
    max_tokens: int
    seed: int = 0
    sampling: Sampling = Sampling()
    continues: bool = False
    media: tuple[Media, ...] = ()

    @property
    def input(self) -> ModelInput:
        """The prompt with its media. Caches and routers compare requests by its ``key``."""
        return ModelInput(self.prompt, self.media)


Top = NDArray[np.float32]
"""``[2, k]``: ids, which are exact in float32, and their log-probs."""


@dataclass
class Generation:
    """The answer to a request.

    Attributes:
        ids: The tokens drawn, the stop token included.
        log_probs: Each token's log-prob under the sampling distribution, after temperature, top-k and top-p.
        versions: The policy version that drew each.
        stop_reason: ``"stop"`` or ``"length"``.
        experts: For routing replay, where the engine reports it: what a mixture's routers chose for the prompt and for
            the tokens drawn but the last. Consecutive pieces ``[tokens, routers, k]``, counted from 1.
        top: With ``top_log_probs``, the likeliest ids and their log-probs at each token.
    """

    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    stop_reason: str = ""
    experts: list[NDArray[np.int16]] = field(default_factory=list, compare=False, repr=False)
    top: list[Top] = field(default_factory=list, compare=False, repr=False)


@dataclass(eq=False)
class Stream:
    """A request that is being answered, with its random numbers."""

    request: Request
    generation: Generation = field(default_factory=Generation)

    def __post_init__(self) -> None:
        greedy = self.request.sampling.temperature == 0
        self.uniforms = np.random.default_rng(self.request.seed).random(self.request.max_tokens) * (not greedy)


Finished = list[tuple[Request, Generation]]


class Engine(ABC):
    """An inference engine with a copy of a policy's weights. Its caller drives it: ``add`` requests, then ``step``.

    Attributes:
        version: The policy version that the engine holds; ``None`` while it holds none.
        follows: Whether ``step`` syncs by itself. Switch it off where another thread may be in the middle of an
            update, and call ``sync`` when it is not.
        end_tokens: Every EOS token of the tokenizer, the config and the generation config.
        context_length: The most tokens of a prompt and its completion together, if there is a limit.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.version: int | None = None
        self.follows = True
        self.context_length = policy.backbone.context_length
        model = policy.causal_lm
        self.end_tokens: set[int] = set()
        for source in (policy.tokenizer, model.config.get_text_config(), getattr(model, "generation_config", None)):
            ids = getattr(source, "eos_token_id", None)
            self.end_tokens.update([ids] if isinstance(ids, int) else ids or ())

    def add(self, request: Request) -> None:
        """Queue a request."""
        self.policy.backbone.tower.checked(request.input)
        if not len(request.prompt) or request.max_tokens < 1:
            raise InputError("A request needs at least one prompt token, and max_tokens of at least 1.")
        if self.context_length and len(request.prompt) + request.max_tokens > self.context_length:
            raise InputError(
                f"{len(request.prompt)} prompt tokens and {request.max_tokens} more do not fit the model's "
                f"context of {self.context_length}."
            )
        if request.sampling.top_log_probs > self.policy.backbone.vocabulary:
            raise InputError(f"top_log_probs is above the model's {self.policy.backbone.vocabulary} tokens.")
        if request.sampling.stop and self.policy.tokenizer is None:
            raise InputError("Stop strings need a tokenizer. Pass one to Policy.")
        self._add(request)

    def step(self) -> Finished:
        """Work for a short while, and return the requests that finished."""
        if self.follows:
            self.sync()
        return self._step()

    def sync(self) -> None:
        """Load the policy's weights if its version has changed."""
        if self.version != (version := self.policy.version):
            self.version = None
            self._load_weights()
            self.version = version

    def generate(self, requests: Sequence[Request]) -> list[Generation]:
        """Run requests to their end, and return their generations. The engine must have no other requests."""
        done: dict[Request, Generation] = {}
        distinct = dict.fromkeys(requests)
        try:
            for request in distinct:
                self.add(request)
            while len(done) < len(distinct):
                done.update(self.step())
        finally:
            for request in distinct.keys() - done.keys():
                self.abort(request)
        return [done[request] for request in requests]

    def stop_reason(self, request: Request, ids: Sequence[int]) -> str:
        """Why a request ends with the last of ``ids``; empty if it goes on."""
        sampling = request.sampling
        if ids[-1] in sampling.stop_token_ids or (ids[-1] in self.end_tokens and not sampling.ignore_eos):
            return "stop"
        if sampling.stop:
            # A token holds at least one byte. One more token keeps a leading space from being dropped.
            reach = max(len(string.encode()) for string in sampling.stop) + 1
            text = self.policy.tokenizer.decode(ids[-reach:], clean_up_tokenization_spaces=False)
            if any(string in text for string in sampling.stop):
                return "stop"
        return "length" if len(ids) >= request.max_tokens else ""

    @abstractmethod
    def abort(self, request: Request) -> None:
        """Drop a request, if it is still there."""

    def rest(self) -> None:  # noqa: B027
        """Free memory that is cheap to allocate again. Called before an update, when no request is running."""

    def close(self) -> None:  # noqa: B027
        """Release processes and connections."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _extend(
        self, stream: Stream, ids: Sequence[int], log_probs: Sequence[float], top: Sequence[Top], version: int
    ) -> bool:
        """Take new tokens up to the one that ends the request, and say whether there was one."""
        generation = stream.generation
        for i, (token, log_prob) in enumerate(zip(ids, log_probs, strict=True)):
            if not math.isfinite(log_prob):
                advice = "Its weights have diverged: lower the learning rate."
                if self.policy.dtype == torch.float16:
                    advice = "Some models, such as Gemma, overflow float16: try --dtype float32, or a lower rate."
                raise RunError(f"The model's logits are not finite. {advice}")
            generation.ids.append(token)
            generation.log_probs.append(log_prob)
            generation.versions.append(version)
            if count := stream.request.sampling.top_log_probs:
                generation.top.append(top[i][:, :count])
            generation.stop_reason = self.stop_reason(stream.request, generation.ids)
            if generation.stop_reason:
                return True
        return False

    @abstractmethod
    def _add(self, request: Request) -> None: ...

    @abstractmethod
    def _step(self) -> Finished: ...

    @abstractmethod
    def _load_weights(self) -> None:
        """Take ``policy.named_weights()``. Running requests go on; no new one may read an older cache."""
