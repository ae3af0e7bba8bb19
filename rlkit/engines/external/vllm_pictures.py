"""Prompts with pictures, as vLLM takes them. It runs the processor itself, and must arrive at the learner's tokens."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from rlkit.chat import Processor
from rlkit.errors import InputError
from rlkit.model_input import Media, ModelInput
from rlkit.models.vision.plain import text_token
from rlkit.pictures import Picture


def name_of(medium: Media, stamp: str) -> str:
    """vLLM keeps a picture's features under this name. With the weights' ``stamp`` in it, none outlives them."""
    return f"{medium.digest.hex()}-{stamp}"


def engine_input(renderer: Any, processor: Processor, prompt: ModelInput, stamp: str) -> dict[str, Any]:
    """For vLLM in this process: it is shown the pictures alone, and they are then put where ``prompt`` has them."""
    token, ours = processor.tokenizer.convert_tokens_to_ids(processor.token), list(prompt.ids)
    alone = {
        "prompt_token_ids": [token, text_token(processor)] * len(prompt.media),
        "multi_modal_data": {"image": [processor.image(medium.data) for medium in prompt.media]},
        "multi_modal_uuids": {"image": [name_of(medium, stamp) for medium in prompt.media]},
    }
    (rendered,) = renderer.render_cmpl([alone])
    theirs, places = rendered["prompt_token_ids"], []
    for medium, place in zip(prompt.media, rendered["mm_placeholders"]["image"], strict=True):
        own = theirs[place.offset : place.offset + place.length]
        offset = ours.index(processor.placeholder, medium.start) - own.index(processor.placeholder)
        if _filled(own, processor) != _filled(ours[offset : medium.stop], processor):
            raise InputError(f"vLLM gives {medium.data} other tokens than transformers does. Use --engine local.")
        places.append(dataclasses.replace(place, offset=offset))
    return rendered | {"prompt_token_ids": ours, "mm_placeholders": {"image": places}, "cache_salt": stamp}


def _filled(ids: Sequence[int], processor: Processor) -> list[int]:
    return [i for i, token in enumerate(ids) if token == processor.placeholder]


def collapsed(processor: Processor, prompt: ModelInput) -> list[int]:
    """For a server: the ids with one token for each picture, which it expands again."""
    tokenizer, ids = processor.tokenizer, list(prompt.ids)
    for medium in reversed(prompt.media):
        text, start, stop = processor.expansion(medium.data).text, medium.start, medium.stop
        before, after = text[: len(text) - len(text.lstrip())], text[len(text.rstrip()) :]
        # Gemma 3's white space around a picture shares a token with that of the text.
        first, last = start - len(tokenizer.tokenize(before)), stop + len(tokenizer.tokenize(after))
        short = tokenizer.decode(ids[first:start]).removesuffix(before) + processor.token
        short += tokenizer.decode(ids[stop:last]).removeprefix(after)
        ids[first:last] = tokenizer.encode(short, add_special_tokens=False)
    return ids


def content_parts(processor: Processor, prompt: ModelInput, stamp: str) -> list[dict[str, str]]:
    return [
        {"type": "image_url", "url": _data_url(medium.data, processor.max_pixels), "uuid": name_of(medium, stamp)}
        for medium in prompt.media
    ]


@functools.lru_cache(64)
def _data_url(picture: Picture, max_pixels: int | None) -> str:
    return Picture.of(picture.image(max_pixels)).data_url()
