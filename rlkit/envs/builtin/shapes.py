"""Where a shape is in a picture: a task that a very small vision-language model can learn on a CPU."""

from __future__ import annotations

import functools
import random
import re
from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw

from rlkit.pictures import Picture
from rlkit.rewards.text import replies
from rlkit.tasks.rows import Row
from rlkit.tasks.splits import TEST_SIZE, generate, is_train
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

    def sample(side: str, rng: random.Random) -> tuple[Any, Row]:
        x, y = (centre + rng.randint(-8, 8) for centre in _CENTRES[side])
        shape = x, y, rng.randint(10, 15), rng.choice(_COLOURS), rng.random() < 0.5
        return shape, {"prompt": _QUESTION, "image": shape, "answer": side}

    # The sides take turns. A batch with more of one would mostly teach the model to prefer that word.
    by_side = [generate(functools.partial(sample, side), split, seed, size) for side in _CENTRES]
    rows = [row for four in zip(*by_side, strict=False) for row in four][: size if is_train(split) else TEST_SIZE]
    pictures = [_draw(*row["image"]) for row in rows]
    if shuffle_pictures:
        random.Random(0).shuffle(pictures)
    rows = [row | {"image": picture} for row, picture in zip(rows, pictures, strict=True)]
    return Tasks(rows, [right_side], shuffle=False, seed=seed if is_train(split) else 0)


def _draw(x: int, y: int, radius: int, colour: str, is_round: bool) -> Picture:
    image = Image.new("RGB", (_SIZE, _SIZE), "white")
    pen = ImageDraw.Draw(image)
    (pen.ellipse if is_round else pen.rectangle)((x - radius, y - radius, x + radius, y + radius), colour)
    return Picture.of(image)
