"""What a model reads. Whatever shares prefixes compares inputs by their ``key``."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlkit.errors import InputError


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
    """Token ids, and the media for which some of them are placeholders."""

    ids: Sequence[int]
    media: tuple[Media, ...] = ()

    @property
    def key(self) -> NDArray[np.int64]:
        """The ids, with a negative number from its digest at each position of a medium.

        Two inputs give the model the same prefix exactly as far as their keys agree.
        """
        key = np.array(self.ids, np.int64)
        for medium in self.media:
            key[medium.start : medium.stop] = ~(int.from_bytes(medium.digest[:8]) >> 1)
        return key

    def extended(self, ids: Sequence[int]) -> ModelInput:
        """This input, and then ``ids``."""
        return ModelInput([*self.ids, *ids], self.media)

    def head(self, length: int) -> ModelInput:
        """The first ``length`` tokens, and the rest of a medium that starts among them."""
        media = tuple(medium for medium in self.media if medium.start < length)
        return ModelInput(self.ids[: max([length, *(medium.stop for medium in media)])], media)

    def starts_with(self, other: ModelInput) -> bool:
        size = len(other.ids)
        shared_media = tuple(medium for medium in self.media if medium.start < size)
        return shared_media == other.media and list(self.ids[:size]) == list(other.ids)

    def require_text(self) -> None:
        """Raise if it has media, which no model is given: it would read only their placeholders."""
        if self.media:
            raise InputError("The model's input has a picture or another medium. Only text is supported.")
