"""A model's own processor, which turns a picture into placeholder tokens and the vision tower's tensors."""

from __future__ import annotations

import hashlib
import json
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cachetools import LRUCache
from PIL import ImageOps
from PIL.Image import Image

from rlkit.errors import InputError
from rlkit.model_input import Media, ModelInput
from rlkit.pictures import Picture

CACHE_BYTES = 1 << 30
_EXPANSIONS = 1024
_THINNEST = 200
"""Qwen's processors refuse a longer ratio of sides, and a tool that crops may give one. It gets a margin."""
_TOKEN_TYPES = {"token_type_ids", "mm_token_type_ids"}


class Expansion(NamedTuple):
    """What the template's image token becomes for one picture: a text, and the tokens of a ``Media``'s span."""

    text: str
    ids: list[int]
    token_types: dict[str, Any]


class Processor:
    """Runs the processor on pictures, and keeps the latest results, up to ``CACHE_BYTES``.

    Args:
        processor: From ``transformers``.
        max_pixels: A larger picture is scaled down first, and tiles are made of no more pixels than this.
        processor_kwargs: Settings of the image processor, such as ``do_image_splitting``.

    Attributes:
        options: What the processor is called with.
        token: What a chat template writes for a picture.
        placeholder: The id of the tokens that the picture's features replace.
        reserved: The tokens that only a picture, or another medium, may bring into an input.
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
        others = (getattr(processor, f"{kind}_token", None) for kind in ("video", "audio"))
        self.reserved = [
            self.token,
            self.tokenizer.convert_ids_to_tokens(self.placeholder),
            *map(str, filter(None, others)),
        ]
        settings = [images.to_dict(), self.options, max_pixels]
        self._settings = json.dumps(settings, sort_keys=True, default=str).encode()
        self._tensors: LRUCache[tuple[bytes, ...], dict[str, Any]] = LRUCache(CACHE_BYTES, _bytes)
        self._expansions: LRUCache[bytes, Expansion] = LRUCache(_EXPANSIONS)
        self._lock = threading.RLock()

    @classmethod
    def given_as(cls, tokenizer: Any) -> Processor | None:
        """The processor, if one was passed in the place of a tokenizer: ours, or one of ``transformers``."""
        if isinstance(tokenizer, Processor):
            return tokenizer
        return cls(tokenizer) if hasattr(tokenizer, "image_processor") else None

    def inputs(self, row: ModelInput) -> dict[str, Any]:
        """What the model's ``forward`` takes for this row beside ``input_ids``, as a batch of one. Callers share it."""
        if not row.media:
            return {}
        self.check(row)
        inputs = dict(self._processed([medium.data for medium in row.media]))
        del inputs["input_ids"]
        for key in inputs.keys() & _TOKEN_TYPES:
            inputs[key] = inputs[key].new_zeros(1, len(row.ids))
        for medium in row.media:
            for key, values in self.expansion(medium.data).token_types.items():
                inputs[key][0, medium.start : medium.stop] = values
        return inputs

    def check(self, row: ModelInput) -> None:
        """Raise unless each picture has the tokens that this processor gives it."""
        for medium in row.media:
            if list(row.ids[medium.start : medium.stop]) != self.expansion(medium.data).ids:
                raise InputError(
                    f"The row's tokens for {medium.data} were made by another processor, or with other settings, than "
                    "this model's. Give both the same max_pixels and processor_kwargs."
                )

    def image(self, picture: Picture) -> Image:
        """What the processor is given, with ``options``."""
        image = picture.image(self.max_pixels)
        if (least := math.ceil(max(image.size) / _THINNEST)) > min(image.size):
            return ImageOps.pad(image, (max(image.width, least), max(image.height, least)), color="white")
        return image

    def expansion(self, picture: Picture) -> Expansion:
        with self._lock:
            if (found := self._expansions.get(picture.digest)) is None:
                found = self._expansions[picture.digest] = self._expand(picture)
            return found

    def media(self, ids: Sequence[int], pictures: Sequence[Picture], offset: int = 0) -> tuple[Media, ...]:
        """Where ``pictures`` stand in ``ids``, which have their expansions in order, and start at ``offset``."""
        media, stop, ids = [], 0, list(ids)
        for picture in pictures:
            own = self.expansion(picture).ids
            start = ids.index(self.placeholder, stop) - own.index(self.placeholder)
            if ids[start : (stop := start + len(own))] != own:
                raise InputError(f"The tokens of {picture} change with the text around it.")
            digest = hashlib.sha256(picture.digest + self._settings).digest()
            media.append(Media(offset + start, offset + stop, digest, picture))
        return tuple(media)

    def _expand(self, picture: Picture) -> Expansion:
        processed = self._processed([picture])
        ids = processed["input_ids"][0].tolist()
        text = self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        if self.placeholder not in ids or self.tokenizer.encode(text, add_special_tokens=False) != ids:
            raise InputError(f"{type(self.processor).__name__} does not place pictures by placeholder tokens.")
        # White space at the ends may join the text beside it in one token.
        inside = [i for i, token in enumerate(ids) if token == self.placeholder or self.tokenizer.decode(token).strip()]
        span = slice(inside[0], inside[-1] + 1)
        return Expansion(text, ids[span], {key: processed[key][0, span] for key in processed.keys() & _TOKEN_TYPES})

    def _processed(self, pictures: Sequence[Picture]) -> dict[str, Any]:
        key = tuple(picture.digest for picture in pictures)
        with self._lock:
            if (found := self._tensors.get(key)) is None:
                # Always pixels: given a string, the processor would open the file or fetch the URL.
                given = {"text": [self.token * len(pictures)], "images": [list(map(self.image, pictures))]}
                try:
                    found = dict(self.processor(**given, add_special_tokens=False, return_tensors="pt", **self.options))
                except (ValueError, TypeError, ZeroDivisionError) as error:
                    raise InputError(f"the model's processor refuses {pictures[0]}: {error}") from error
                found.pop("attention_mask", None)
                if _bytes(found) <= self._tensors.maxsize:
                    self._tensors[key] = found
            return found

    def __reduce__(self) -> tuple[Any, ...]:
        return Processor, (self.processor, self.max_pixels, self.options)


def _within(images: Any, max_pixels: int | None) -> dict[str, Any]:
    """Some processors scale every picture up before they cut it into tiles, which would undo the limit."""
    tile = (getattr(images, "max_image_size", None) or {}).get("longest_edge")
    if not (max_pixels and tile):
        return {}
    return {"size": {"longest_edge": min(images.size["longest_edge"], max(1, math.isqrt(max_pixels) // tile) * tile)}}


def _bytes(tensors: Mapping[str, Any]) -> int:
    return sum(getattr(value, "nbytes", 0) for value in tensors.values())
