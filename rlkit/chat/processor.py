"""A model's own processor, which turns a picture into placeholder tokens and the vision tower's tensors."""

from __future__ import annotations

import hashlib
import json
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache
from torch import Tensor

from rlkit.errors import InputError
from rlkit.model_input import Media
from rlkit.pictures import Picture

CACHE_BYTES = 1 << 30
_EXPANSIONS = 4096


class Expansion(NamedTuple):
    """What the template's image token becomes for one picture: a text, with so many placeholder tokens."""

    text: str
    placeholders: int


class Processor:
    """Runs the processor on one picture at a time, and keeps the latest results, up to ``CACHE_BYTES``.

    Args:
        processor: From ``transformers``.
        max_pixels: A larger picture is scaled down first, and tiles are made of no more pixels than this.
        processor_kwargs: Settings of the image processor, such as ``do_image_splitting``.

    Attributes:
        options: What the processor is called with.
        token: What a chat template writes for a picture.
        placeholder: The id of the tokens that the picture's features replace.
    """

    def __init__(
        self, processor: Any, max_pixels: int | None = None, processor_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        if max_pixels is not None and max_pixels < 1:
            raise InputError(f"max_pixels must be at least 1, not {max_pixels}.")
        self.processor, self.tokenizer, self.max_pixels = processor, processor.tokenizer, max_pixels
        self.tokenizer.chat_template = processor.chat_template or self.tokenizer.chat_template
        images = processor.image_processor
        known = images.valid_kwargs.__annotations__
        if unknown := sorted(set(processor_kwargs or ()) - set(known)):
            raise InputError(f"{type(images).__name__} has no setting {unknown[0]}. It has: {', '.join(known)}.")
        self.options = _within(images, max_pixels) | dict(processor_kwargs or {})
        self.token = str(processor.image_token)
        # Gemma 3's template writes the token that opens a picture, and only its tokenizer names the placeholder.
        self.placeholder = self.tokenizer.convert_tokens_to_ids(str(getattr(self.tokenizer, "image_token", self.token)))
        settings = [images.to_dict(), self.options, max_pixels]
        self._settings = json.dumps(settings, sort_keys=True, default=str).encode()
        self._tensors: LRUCache[bytes, dict[str, Any]] = LRUCache(CACHE_BYTES, _bytes)
        self._expansions: LRUCache[bytes, Expansion] = LRUCache(_EXPANSIONS)
        self._lock = threading.RLock()

    @classmethod
    def given_as(cls, tokenizer: Any) -> Processor | None:
        """The processor, if one was passed in the place of a tokenizer: ours, or one of ``transformers``."""
        if isinstance(tokenizer, Processor):
            return tokenizer
        return cls(tokenizer) if hasattr(tokenizer, "image_processor") else None

    def tensors(self, picture: Picture) -> dict[str, Any]:
        """What the processor gives for this picture alone, ``input_ids`` too, as a batch of one. Callers share it."""
        with self._lock:
            if (found := self._tensors.get(picture.digest)) is None:
                found = self._process(picture)
                if _bytes(found) <= self._tensors.maxsize:
                    self._tensors[picture.digest] = found
            return found

    def expansion(self, picture: Picture) -> Expansion:
        with self._lock:
            if (found := self._expansions.get(picture.digest)) is None:
                ids = self.tensors(picture)["input_ids"][0].tolist()
                text = self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
                if self.placeholder not in ids or self.tokenizer.encode(text, add_special_tokens=False) != ids:
                    raise InputError(f"{type(self.processor).__name__} does not place pictures by placeholder tokens.")
                found = self._expansions[picture.digest] = Expansion(text, ids.count(self.placeholder))
            return found

    def media(self, ids: Sequence[int], pictures: Sequence[Picture], offset: int = 0) -> tuple[Media, ...]:
        """Where ``pictures`` stand in ``ids``, which have their expansions in order, and start at ``offset``."""
        if not pictures:
            return ()
        places = np.flatnonzero(np.asarray(ids) == self.placeholder) + offset
        ends = np.cumsum([0, *(self.expansion(picture).placeholders for picture in pictures)])
        if len(places) != ends[-1]:
            raise InputError(f"The prompt has {len(places)} image tokens, and its pictures fill {ends[-1]}.")
        return tuple(
            Media(int(places[first]), int(places[end - 1]) + 1, self.digest(picture), picture)
            for picture, first, end in zip(pictures, ends, ends[1:], strict=False)
        )

    def digest(self, picture: Picture) -> bytes:
        """Of the picture and of the settings, which together decide its tensors."""
        return hashlib.sha256(picture.digest + self._settings).digest()

    def _process(self, picture: Picture) -> dict[str, Any]:
        # Always pixels: given a string, the processor would open the file or fetch the URL.
        image = picture.image(self.max_pixels)
        options = {"add_special_tokens": False, "return_tensors": "pt", "input_data_format": "channels_last"}
        try:
            return dict(self.processor(text=[self.token], images=[[image]], **options | self.options))
        except (ValueError, TypeError, ZeroDivisionError) as error:
            raise InputError(f"the model's processor refuses {picture}: {error}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        return Processor, (self.processor, self.max_pixels, self.options)


def _within(images: Any, max_pixels: int | None) -> dict[str, Any]:
    """Some processors scale every picture up before they cut it into tiles, which would undo the limit."""
    tile = (getattr(images, "max_image_size", None) or {}).get("longest_edge")
    if not (max_pixels and tile):
        return {}
    return {"size": {"longest_edge": min(images.size["longest_edge"], max(1, math.isqrt(max_pixels) // tile) * tile)}}


def _bytes(tensors: Mapping[str, Any]) -> int:
    return sum(value.nbytes for value in tensors.values() if isinstance(value, Tensor))
