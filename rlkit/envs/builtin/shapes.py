"""Where a shape is in a picture: a task that a very small vision-language model can learn on a CPU."""

from __future__ import annotations

import random
import re
from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw

from rlkit.pictures import Picture
from rlkit.rewards.text import replies
from rlkit.tasks.rows import Row
from rlkit.tasks.splits import as_tasks, generate
from rlkit.tasks.tasks import Tasks

_SIZE = 128
_CENTRES = {"left": (24, 64), "right": (104, 64), "top": (64, 24), "bottom": (64, 104)}
_COLOURS = ("red", "green", "blue", "orange", "purple", "black")
_QUESTION = "Where is the shape: left, right, top or bottom?"


def right_side(completions: Sequence[Any], answer: Sequence[str]) -> list[float]:
    """1 if the reply names the right side and no other, in any words, else 0."""
    named = (set(re.findall("[a-z]+", reply.lower())) & _CENTRES.keys() for reply in replies(completions))
    return [float(sides == {expected}) for sides, expected in zip(named, answer, strict=True)]


def shapes(split: str = "train", seed: int = 0, *, size: int = 1000, shuffle_pictures: bool = False) -> Tasks:
    """A circle or a square near one side of a picture. The question is always the same, so guessing scores 0.25.

    ``shuffle_pictures`` deals the pictures out to other rows, which shows what a model scores without their help.
    """

    def sample(rng: random.Random) -> tuple[Any, Row]:
        side = rng.choice(list(_CENTRES))
        x, y = (centre + rng.randint(-8, 8) for centre in _CENTRES[side])
        shape = x, y, rng.randint(10, 15), rng.choice(_COLOURS), rng.random() < 0.5
        return shape, {"prompt": _QUESTION, "image": shape, "answer": side}

    rows = generate(sample, split, seed, size)
    pictures = [_draw(*row["image"]) for row in rows]
    if shuffle_pictures:
        random.Random(0).shuffle(pictures)
    rows = [row | {"image": picture} for row, picture in zip(rows, pictures, strict=True)]
    return as_tasks(rows, split, seed, rewards=[right_side])


def _draw(x: int, y: int, radius: int, colour: str, is_round: bool) -> Picture:
    image = Image.new("RGB", (_SIZE, _SIZE), "white")
    pen = ImageDraw.Draw(image)
    (pen.ellipse if is_round else pen.rectangle)((x - radius, y - radius, x + radius, y + radius), colour)
    return Picture.of(image)
