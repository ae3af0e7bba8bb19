"""A picture as a value, from the forms in which data sets, tools and clients have one."""

from __future__ import annotations

import base64
import copy
import hashlib
import io
import math
import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from rlkit.errors import InputError

MOST_PIXELS, MOST_BYTES = 80_000_000, 256 << 20
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
"""Pillow knows more, and for some of those it runs other programs."""
PART_TYPES = ("image", "image_url", "input_image")
_BASE64_STARTS = ("iVBORw0KGgo", "/9j/", "UklGR")
"""Of PNG, JPEG and WebP."""

_alive: weakref.WeakValueDictionary[bytes, Picture] = weakref.WeakValueDictionary()
_lock = threading.Lock()


class Picture:
    """An image file's bytes, known to decode. It never changes, and a process holds equal pictures as one object.

    ``Picture(data)`` takes the bytes. ``of`` and ``read`` take the other forms. All raise ``InputError``.

    Attributes:
        data: The file, as it was given.
        digest: Its SHA-256.
        size: Width and height, upright.
    """

    __slots__ = ("__weakref__", "data", "digest", "size")
    data: bytes
    digest: bytes
    size: tuple[int, int]

    def __new__(cls, data: bytes, size: tuple[int, int] | None = None) -> Picture:
        """``size`` is given for bytes that have been decoded before."""
        digest = hashlib.sha256(data).digest()
        if (known := _alive.get(digest)) is not None:
            return known
        self = super().__new__(cls)
        self.data, self.digest, self.size = bytes(data), digest, size or _decoded(data).size
        with _lock:
            return _alive.setdefault(digest, self)

    @classmethod
    def of(cls, value: Any) -> Picture:
        """From bytes, a data URL, a PIL image, an array of ``uint8`` or an image part. It opens no file and no URL."""
        source = _source(value)
        if isinstance(source, Picture):
            return source
        if isinstance(source, bytes | bytearray | memoryview):
            return cls(bytes(source))
        if isinstance(source, np.ndarray | Image.Image):
            return cls(*_encoded(source))
        if isinstance(source, str) and source.startswith("data:"):
            try:
                return cls(base64.b64decode(source.partition(",")[2]))
            except ValueError as error:
                raise InputError(f"a data URL does not hold a picture in base64: {error}") from None
        if isinstance(source, str | os.PathLike):
            raise InputError(
                f"a picture is given as {str(source)!r:.80}, and rlkit opens no file or URL that a message names. "
                "Give the picture itself: a data URL, bytes, a PIL image or rlkit.Picture.read(path)."
            )
        raise InputError(f"{'an image part has no picture' if source is None else f'{source!r:.60} is no picture'}.")

    @classmethod
    def read(cls, value: Any, folder: str | os.PathLike[str] = "") -> Picture:
        """As ``of``, but also from a path, which may be relative to ``folder``. For your own data only."""
        if (file := file_of(value, folder)) is None:
            return cls.of(value)
        try:
            with file.open("rb") as stream:
                return cls(stream.read(min(file.stat().st_size, MOST_BYTES + 1)))
        except (OSError, InputError) as error:
            raise InputError(f"{file}: {error}") from None

    def image(self, max_pixels: int | None = None) -> Image.Image:
        """The pixels in RGB: upright, on white where they are transparent, and scaled down to ``max_pixels``."""
        image = _rgb(_decoded(self.data))
        if max_pixels and (scale := math.sqrt(max_pixels / math.prod(image.size))) < 1:
            width, height = (max(1, int(side * scale)) for side in image.size)
            image = image.resize((width, height), Image.Resampling.BICUBIC)
        return image

    def pil(self) -> Image.Image:
        """As ``datasets`` would give it: upright, in the file's own mode, and decoded only when it is used."""
        image = Image.open(io.BytesIO(self.data), formats=FORMATS)
        return ImageOps.exif_transpose(image) if "exif" in image.info else image

    def part(self) -> dict[str, Any]:
        """As a part of a message's ``content``."""
        return {"type": "image", "image": self}

    def data_url(self) -> str:
        """For an API that takes pictures. One with EXIF or alpha, or in a rare format, becomes a plain PNG."""
        image = Image.open(io.BytesIO(self.data), formats=FORMATS)
        is_plain = image.mode in ("RGB", "L") and not (image.has_transparency_data or image.getexif())
        if is_plain and image.format in ("PNG", "JPEG", "WEBP"):
            return f"data:{Image.MIME[image.format]};base64,{base64.b64encode(self.data).decode()}"
        return "data:image/png;base64," + base64.b64encode(_encoded(self.image())[0]).decode()

    def __reduce__(self) -> tuple[Any, ...]:
        return Picture, (self.data, self.size)

    def __deepcopy__(self, memo: Any) -> Picture:
        return self

    def __repr__(self) -> str:
        return f"<picture {self.size[0]}x{self.size[1]} {self.digest.hex()[:16]}>"


def is_picture_part(part: Any) -> bool:
    """Whether a part of a message's content is a picture, or the place for one."""
    if isinstance(part, Mapping):
        return part.get("type") in PART_TYPES
    return isinstance(part, Picture | Image.Image)


def is_placeholder(part: Any) -> bool:
    """Whether it is an image part without its picture, which a column then holds."""
    return is_picture_part(part) and _source(part) is None


def is_picture_file(data: bytes) -> bool:
    """By the header alone."""
    try:
        _check_size(Image.open(io.BytesIO(data), formats=FORMATS))
    except Exception:
        return False
    return True


def file_of(value: Any, folder: str | os.PathLike[str]) -> Path | None:
    """The file that a picture is given by, if by any. Raises unless it exists."""
    if (path := path_of(value)) is None:
        return None
    if path.startswith(("http://", "https://")):
        raise InputError(f"the picture {path:.200} is a URL, which is not fetched. Download it, and give its path.")
    file = Path(folder, os.path.expanduser(path.removeprefix("file://")))
    if not os.path.isfile(file):
        raise InputError(f"the picture {file!s:.200} does not exist.")
    return file


def as_pil(value: Any) -> Any:
    """A deep copy with a PIL image for each ``Picture``, for code that was written for ``datasets``."""
    pictures = set(_inside(value)) if _alive else ()
    return copy.deepcopy(value, {id(picture): picture.pil() for picture in pictures})


def _inside(value: Any) -> Iterator[Picture]:
    if isinstance(value, Picture):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _inside(item)


def path_of(value: Any) -> str | None:
    """The path or URL by which a picture is given, if it is not given itself."""
    source = _source(value)
    is_path = isinstance(source, os.PathLike) or (isinstance(source, str) and not source.startswith("data:"))
    return os.fspath(source).strip() if is_path else None


def _source(value: Any) -> Any:
    """What is inside a part of ``transformers``, OpenAI, Anthropic or MCP, or inside a cell of ``datasets``."""
    if isinstance(value, str) and value.startswith(_BASE64_STARTS) and "." not in value:
        return f"data:,{value}"
    if not isinstance(value, Mapping):
        return value
    for key in ("image", "image_url", "source", "bytes", "data", "base64", "url", "path"):
        if (inner := _source(value.get(key))) is not None:
            is_base64 = key in ("data", "base64") and isinstance(inner, str) and not inner.startswith("data:")
            return f"data:,{inner}" if is_base64 else inner
    return None


def _decoded(data: bytes) -> Image.Image:
    if len(data) > MOST_BYTES:
        raise InputError(f"a picture has more than {MOST_BYTES >> 20} MB. Scale it down.")
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        _check_size(image)
        return ImageOps.exif_transpose(image)
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"a picture has more than {MOST_PIXELS:,} pixels. Scale it down.") from None
    except Image.UnidentifiedImageError:
        raise InputError(f"a picture is damaged, or none of {', '.join(FORMATS)}.") from None
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise InputError(f"a picture is damaged: {error}.") from None


def _encoded(image: Image.Image | np.ndarray) -> tuple[bytes, tuple[int, int]]:
    try:
        image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        _check_size(image)
        image = ImageOps.exif_transpose(image)
        image = image if image.mode in ("1", "L", "LA", "P", "RGBA", "I;16") else _rgb(image)
        image.save(file := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
    except InputError:
        raise
    except (OSError, SystemError, TypeError, ValueError) as error:  # Pillow 11 has SystemError for an empty image.
        raise InputError(f"a picture cannot be read: {error}.") from None
    return file.getvalue(), image.size


def _check_size(image: Image.Image) -> None:
    if image.width * image.height > MOST_PIXELS:
        raise InputError(
            f"a picture has more than {MOST_PIXELS:,} pixels ({image.width}x{image.height}). Scale it down."
        )


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which convert would cut off at 255.
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
