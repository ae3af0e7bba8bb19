"""What a model reads. Whatever shares prefixes compares inputs by their ``key``."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ID_BITS = 32


@dataclass(frozen=True)
class Media:
    """One picture, with all the tokens that the processor writes for it, from ``start`` up to ``stop``.

    Those are its placeholders, and any that open and close it, or mark its rows and tiles.

    Attributes:
        digest: A hash of the picture and the processor's settings. Media with equal digests are the same.
        data: The ``Picture``. ``policy.processor`` makes the tensors that the vision tower reads.
    """

    start: int
    stop: int
    digest: bytes
    data: Any = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class ModelInput:
    """Token ids, and the media for which some of them are placeholders.

    ``experts`` ``[tokens, routers, k]`` are a mixture's recorded choices, as in a batch's ``("tokens", "experts")``.
    """

    ids: Sequence[int]
    media: tuple[Media, ...] = ()
    experts: NDArray[np.int16] | None = field(default=None, compare=False, repr=False)

    @property
    def key(self) -> NDArray[np.int64]:
        """The ids, with a negative number from its digest at each position of a medium, and a hash of any ``experts``.

        Two inputs give the model the same prefix exactly as far as their keys agree.
        """
        key = np.array(self.ids, np.int64)
        if self.experts is not None:
            chosen = self.experts.reshape(len(key), -1)
            key |= (chosen @ _factors(chosen.shape[1])) % 2**31 << _ID_BITS
        for medium in self.media:
            key[medium.start : medium.stop] = ~(int.from_bytes(medium.digest[:8]) >> 1)
        return key

    def extended(self, ids: Sequence[int]) -> ModelInput:
        """This input, and then ``ids``."""
        return ModelInput([*self.ids, *ids], self.media)

    def head(self, length: int) -> ModelInput:
        """The first ``length`` tokens, and the rest of a medium that starts among them."""
        media = tuple(medium for medium in self.media if medium.start < length)
        length = max([length, *(medium.stop for medium in media)])
        return ModelInput(self.ids[:length], media, None if self.experts is None else self.experts[:length])

    def starts_with(self, other: ModelInput) -> bool:
        size = len(other.ids)
        shared_media = tuple(medium for medium in self.media if medium.start < size)
        return shared_media == other.media and list(self.ids[:size]) == list(other.ids)


def token_ids(key: NDArray[np.int64]) -> NDArray[np.int64]:
    """A ``key`` without its hash of the experts. Media stay negative."""
    return np.where(key < 0, key, key % 2**_ID_BITS)


@functools.cache
def _factors(count: int) -> NDArray[np.int64]:
    return np.random.default_rng(0).integers(2**31, size=count)
