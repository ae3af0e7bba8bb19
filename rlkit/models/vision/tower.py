"""Runs a model's vision tower once for each picture."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor, nn

from rlkit.chat import Processor
from rlkit.errors import InputError
from rlkit.memory import memory_limit
from rlkit.model_input import Media, ModelInput
from rlkit.models.forward.fused import fuse
from rlkit.models.multimodal import tower_weights
from rlkit.models.vision.features import Features, Reader, Unsupported, without_layers
from rlkit.models.weights.twin import twin_with
from rlkit.models.weights.view import Weights

Encoded = dict[bytes, Features]
"""Pictures by their digests."""


class Tower:
    """The vision tower and the connector of ``body``, if it has them.

    A frozen one may be used from any thread, and keeps its results in a cache. A trained one keeps them only
    while ``holding`` is open.

    Attributes:
        cache_bytes: The most that the cache holds, in host memory. It forgets what was used longest ago.
    """

    def __init__(self, body: Any, weights: Weights, processor: Processor | None) -> None:
        self.body, self.weights, self.processor = body, weights, processor
        self.cache_bytes = memory_limit() // 32
        self._parameters = tower_weights(body) if processor else []
        self._refusal: str | None = None
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_lock", "_cache", "_held")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._lock, self._stamp = threading.Lock(), object()
        self._cache: LRUCache[bytes, Features] = LRUCache(0)
        self._held: _Held | None = None

    @property
    def is_trained(self) -> bool:
        return any(weight.requires_grad for weight in self._parameters)

    @property
    def defers_backward(self) -> bool:
        """Whether the features that ``encode`` gives now are cut off from the tower's graph."""
        return self._held is not None and self._held.learns and torch.is_grad_enabled()

    def checked(self, row: ModelInput) -> ModelInput:
        """``row``, if this model can read its pictures."""
        if row.media and self._refusal:
            raise InputError(f"rlkit cannot show pictures to a {type(self.weights.model).__name__}: {self._refusal}.")
        if row.media:
            self._require().check(row)
        return row

    def _require(self) -> Processor:
        if self.processor is None:
            raise InputError(
                f"The input has a picture, but this {type(self.weights.model).__name__} has no image processor. Load "
                "a vision-language model with from_pretrained, or pass its processor in the place of the tokenizer."
            )
        return self.processor

    @torch.no_grad()
    def why_no_tree(self) -> str | None:
        """Why pictures cannot enter a prefix tree; ``None`` if they can, or if they will be refused."""
        try:
            with self._autocast():
                self._reader(trained=False).probe()
        except Unsupported as error:
            self._refusal = str(error)
        except NotImplementedError as error:
            return str(error)
        except (TypeError, AttributeError, KeyError, ValueError, IndexError, RuntimeError) as error:
            return f"its vision tower does not run apart ({type(error).__name__}: {error})"
        return None

    def encode(self, media: Iterable[Media]) -> Encoded:
        """The features of each distinct picture, if ``why_no_tree`` finds nothing."""
        if not (distinct := {medium.digest: medium for medium in media}):
            return {}
        trained = self.is_trained
        read = functools.partial(self._read, functools.cache(lambda: self._reader(trained)))
        if not trained:
            return {digest: self._cached(read, medium) for digest, medium in distinct.items()}
        self._stamp = object()
        # Among passes that learn, one that does not may use other weights.
        held = self._held if self._held and self._held.learns == torch.is_grad_enabled() else None
        return {digest: held.get(read, medium) if held else read(medium) for digest, medium in distinct.items()}

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """For passes between which no weight changes, all with a gradient or all without. It may be nested.

        A trained tower then sees each picture once. The passes read detached copies of its features, whose summed
        gradients go back through it in ``finish``, or at the end.
        """
        outer = self._held
        self._held = held = _Held(outer.features if outer else {}) if self.is_trained else None
        try:
            yield
            if held:
                held.finish(())
        finally:
            self._held = outer

    def finish(self, needed: Container[bytes]) -> None:
        """Make the backward pass of the held pictures, and free their graphs, but for those still ``needed``."""
        if self._held:
            self._held.finish(needed)

    def snapshot(self) -> Tower:
        """A frozen tower with the weights that this one computes with now."""
        if not self.is_trained:
            return self
        names, new = self.weights.names(), copy.copy(self)
        frozen = {w: self.weights.value(w, names[w]).clone() for w in self._parameters if w.requires_grad}
        new._parameters = []
        new.body = twin_with(without_layers(self.body), {w: nn.Parameter(x, False) for w, x in frozen.items()})
        return new

    def _cached(self, read: Callable[[Media], Features], medium: Media) -> Features:
        # An engine works in inference mode, whose tensors a learner could not use.
        with self._lock, torch.inference_mode(False), torch.no_grad():
            if (stamp := (self.cache_bytes, [weight._version for weight in self._parameters])) != self._stamp:
                self._stamp, self._cache = stamp, LRUCache(self.cache_bytes, lambda features: features.nbytes)
            if (features := self._cache.get(medium.digest)) is None:
                features = read(medium)
                features = features._replace(values=features.values.cpu())
                if features.nbytes <= self.cache_bytes:
                    self._cache[medium.digest] = features
            return features

    def _reader(self, trained: bool) -> Reader:
        front, processor, dtype = without_layers(self.body), self._require(), self.weights.dtype
        weights = self.weights if trained else Weights(front, dtype)  # The learner's are for its own thread.
        attention = "sdpa" if self.body._supports_sdpa else "eager"
        adapt = functools.partial(fuse, dtype=dtype)
        view = weights.trainable_view(front, adapt, checkpointing=trained, _attn_implementation_internal=attention)
        return Reader(view, processor, front.device)

    def _read(self, reader: Callable[[], Reader], medium: Media) -> Features:
        with self._autocast():
            features = reader()(medium.data)
        return features._replace(values=features.values.to(self.weights.dtype))

    def _autocast(self) -> torch.autocast:
        device, dtype = self.body.get_input_embeddings().weight.device, self.weights.dtype
        return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


class _Held:
    """A trained tower's features during an update, and the graphs that still wait for their gradients."""

    def __init__(self, features: Encoded) -> None:
        self.features, self.learns = features, torch.is_grad_enabled()
        self._graphs: dict[bytes, Tensor] = {}

    def get(self, read: Callable[[Media], Features], medium: Media) -> Features:
        if medium.digest not in (self._graphs if self.learns else self.features):
            features = read(medium)
            self._graphs[medium.digest] = values = features.values
            detached = values.detach().float().requires_grad_(values.requires_grad)
            self.features[medium.digest] = features._replace(values=detached)
        return self.features[medium.digest]

    def finish(self, needed: Container[bytes]) -> None:
        for digest in [digest for digest in self._graphs if digest not in needed]:
            computed, features = self._graphs.pop(digest), self.features[digest]
            if (grad := features.values.grad) is not None:
                computed.backward(grad.to(computed.dtype))
            self.features[digest] = features._replace(values=computed.detach().cpu())
