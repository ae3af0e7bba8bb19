import base64
import copy
import io
import pickle
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from rlkit import InputError, Picture
from rlkit.chat.messages import standard


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


RED = Image.new("RGB", (6, 4), "red")
TEXT = base64.b64encode(file_of(RED)).decode()
URL = f"data:image/png;base64,{TEXT}"


@pytest.mark.parametrize(
    "part",
    [
        RED,
        {"type": "image", "image": np.asarray(RED)},
        {"type": "image", "image": {"bytes": file_of(RED, "WEBP", lossless=True), "path": "gone.webp"}},
        {"type": "image", "text": None, "url": URL},
        {"type": "image", "base64": TEXT},
        {"type": "image", "image": TEXT},
        {"type": "image_url", "image_url": {"url": URL, "detail": "low"}},
        {"type": "input_image", "image_url": URL},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": TEXT}},
        {"type": "image", "data": TEXT, "mimeType": "image/png"},
    ],
)
def test_every_form_gives_the_same_pixels(part):
    text, image = standard({"role": "user", "content": ["Look", {"type": "text", "text": ":"}, part]})["content"]
    assert text == {"type": "text", "text": "Look:"}
    assert image["image"].image().tobytes() == RED.tobytes()


@pytest.mark.parametrize("key", ["image", "url", "path", "image_url"])
def test_a_message_cannot_name_a_file(key, tmp_path):
    RED.save(path := tmp_path / "red.png")
    assert Picture.read({key: str(path)}).size == (6, 4)
    for name in (path, str(path), path.as_uri()):
        with pytest.raises(InputError, match="opens no file or URL"):
            standard({"role": "tool", "content": [{"type": "image", key: name}]})


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(format):
    lying, exif = Image.new("RGB", (32, 16), "white"), Image.Exif()
    lying.paste("black", (0, 0, 16, 16))
    exif[0x0112] = 6  # The left side is the top.
    data = file_of(lying, format, exif=exif)
    for picture in (Picture(data), Picture.of(Image.open(io.BytesIO(data)))):
        assert picture.size == picture.pil().size == (16, 32)
        assert picture.image().getpixel((8, 4))[0] < 20 and picture.image().getpixel((8, 28))[0] > 235


def clear_palette():
    image = Image.new("P", (2, 2), 0)
    image.info["transparency"] = 0
    return image


@pytest.mark.parametrize(
    ("image", "format", "shade"),
    [
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), "PNG", 255),
        (Image.new("LA", (2, 2), (0, 51)), "PNG", 204),
        (clear_palette(), "PNG", 255),
        (Image.new("L", (2, 2), 90), "JPEG", 90),
        (Image.new("I;16", (2, 2), 257 * 100), "PNG", 100),
        (Image.new("I;16B", (2, 2), 257 * 100), "TIFF", 100),
        (Image.new("CMYK", (2, 2), (0, 0, 0, 255)), "JPEG", 0),
    ],
)
def test_alpha_and_grey_become_rgb(image, format, shade):
    for picture in (Picture(file_of(image, format)), Picture.of(image)):
        assert picture.image().getpixel((0, 0)) == (shade,) * 3


def claiming(side):
    """A small PNG whose header gives another size."""
    data, header = file_of(RED), b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (b"", "damaged"),
        (file_of(Image.effect_noise((64, 64), 50), "JPEG")[:1000], "damaged"),
        (file_of(RED, "EPS"), "none of PNG"),
        (claiming(10_000), "more than 80,000,000 pixels"),
        (claiming(100_000), "more than 80,000,000 pixels"),
        ("data:image/png;base64,a", "base64"),
        (Image.new("RGB", (0, 3)), "cannot be read"),
        (np.zeros((2, 2, 3)), "cannot be read"),
        (7, "no picture"),
    ],
    ids=range(9),
)
def test_what_is_no_usable_picture_is_refused(value, cause):
    with pytest.raises(InputError, match=cause):
        Picture.of(value)


def test_equal_pictures_are_one_object():
    picture = Picture.of(URL)
    assert picture is Picture(file_of(RED)) is copy.deepcopy(picture) is pickle.loads(pickle.dumps(picture))
    assert picture != Picture.of(Image.new("RGB", (6, 4), "blue"))


def test_max_pixels_only_scales_down_and_keeps_the_shape():
    picture = Picture.of(Image.new("RGB", (400, 100)))
    assert [picture.image(limit).size for limit in (10_000, 10**6)] == [(200, 50), (400, 100)]
