"""A row's pictures: reading them, and their places in its conversation."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from PIL import Image

from rlkit.chat.messages import as_messages, has_pictures, with_pictures
from rlkit.errors import InputError
from rlkit.pictures import Picture, file_of, is_picture_file, is_picture_part, is_placeholder, path_of
from rlkit.tasks.layouts import is_conversation
from rlkit.tasks.literals import parsed
from rlkit.tasks.messages import Message, Prompt
from rlkit.tasks.stored_pictures import StoredPicture

PICTURE_COLUMNS = ("image", "images")
_TAG = "<image>"
"""Marks a picture's place in the texts of LLaVA's, verl's and LLaMA-Factory's data."""
_LOCATION = re.compile(r"^https?://|\.(png|jpe?g|webp|gif|bmp|tiff?|avif|heic|svg)$", re.IGNORECASE)

Read = Callable[[Any], Picture]


def reader(folder: str, decode: bool = True) -> Read:
    """Reads what a row has for a picture. Without ``decode`` it only checks that a file exists, and gives a blank."""

    def read(value: Any) -> Picture:
        if decode:
            return Picture.read(_fetched(value), folder)
        file_of(value, folder)
        return _blank()

    return read


def names_pictures(cell: Any, folder: str) -> bool:
    """Whether a column named ``image`` holds pictures, as this cell shows. It may hold the names of containers."""
    if isinstance(cell, str):
        cell = parsed(cell)
    if isinstance(cell, list | tuple):
        return any(names_pictures(item, folder) for item in cell)
    if isinstance(cell, str) and (path := path_of(cell)) is not None:
        return bool(_LOCATION.search(path)) or os.path.isfile(os.path.join(folder, path))
    if isinstance(cell, Mapping):
        return is_picture_part(cell) or not cell.keys().isdisjoint(("bytes", "path", "url", "image", "image_url"))
    return cell is not None and not isinstance(cell, int | float)


def looks_like_pictures(cell: Any) -> bool:
    """For a column of any name: whether it has a picture, or the name of a picture's file."""
    cell = cell[0] if isinstance(cell, list) and cell else cell
    if isinstance(cell, str):
        return len(cell) < 300 and " " not in cell and cell.lower().endswith((".png", ".jpg", ".jpeg", ".webp"))
    return isinstance(cell.get("bytes") if isinstance(cell, dict) else cell, Image.Image | Picture | StoredPicture)


def read_cell(cell: Any, read: Read) -> Picture | list[Picture] | None:
    """A cell of a picture column, which has one, several or none."""
    if isinstance(cell, str):
        cell = parsed(cell) if cell.strip() else None
    if isinstance(cell, list | tuple):
        return [read(item) for item in cell if item is not None]
    return None if cell is None else read(cell)


def read_inside(value: Any, read: Read) -> Any:
    """Any other cell, with a ``Picture`` for each PIL image, cell of ``datasets``, and picture of a conversation."""
    if isinstance(value, list):
        if is_conversation(value):
            return [_read_message(message, read) for message in value] if has_pictures(value) else value
        return [read_inside(item, read) for item in value]
    if isinstance(value, dict):
        data = value.get("bytes") if value.keys() == {"bytes", "path"} else None
        if isinstance(data, StoredPicture) or (isinstance(data, bytes) and is_picture_file(data)):
            return read(value)
        return {key: read_inside(item, read) for key, item in value.items()}
    return read(value) if isinstance(value, Image.Image) else _fetched(value)


def pictures_of(cells: Sequence[Any]) -> list[Picture]:
    """Those of the cells that ``read_cell`` gave. Some data has a row's only picture in both columns."""
    found = [cell if isinstance(cell, list) else [cell] for cell in cells if cell]
    return max(found, key=len, default=[])


def placed(prompt: Prompt, pictures: Sequence[Picture]) -> Prompt:
    """The prompt with the pictures of its row.

    They fill its empty image parts, or else each ``<image>`` in its text, or else start its first user message.
    """
    if not pictures and (isinstance(prompt, str) or not has_pictures(prompt)):
        return prompt
    messages = as_messages(prompt)
    if pictures and not _places(messages):
        messages = [message if message["role"] == "assistant" else _with_places(message) for message in messages]
    if pictures and not _places(messages):
        first = next((i for i, message in enumerate(messages) if message["role"] == "user"), None)
        if first is None:
            raise InputError("the row has pictures, and no user message to show them in.")
        messages[first] |= {"content": [{"type": "image"}] * len(pictures) + _parts(messages[first])}
    if (places := _places(messages)) != len(pictures):
        raise InputError(f"the prompt has places for {places} pictures, and the row has {len(pictures)}.")
    if places:
        left = iter(pictures)
        for message in messages:
            if _places([message]):
                message["content"] = [next(left).part() if is_placeholder(x) else x for x in message["content"]]
    return with_pictures(messages)


def _places(messages: Sequence[Message]) -> int:
    return sum(sum(map(is_placeholder, m["content"])) for m in messages if isinstance(m.get("content"), list))


def _with_places(message: Message) -> Message:
    parts: list[Any] = []
    for part in _parts(message):
        text = part.get("text") if isinstance(part, Mapping) else part
        if not (isinstance(text, str) and _TAG in text):
            parts.append(part)
            continue
        for i, piece in enumerate(text.split(_TAG)):
            parts += [{"type": "image"}] * bool(i) + [{"type": "text", "text": piece}]
    return message | {"content": parts} if any(map(is_placeholder, parts)) else message


def _parts(message: Message) -> list[Any]:
    content = message.get("content") or ""
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _read_message(message: Message, read: Read) -> Message:
    if isinstance(content := message.get("content"), list):
        parts = [read(x).part() if is_picture_part(x) and not is_placeholder(x) else x for x in content]
        message = message | {"content": parts}
    beside = {key: read_cell(message[key], read) for key in PICTURE_COLUMNS if key in message}
    return message | beside if beside else message


def _fetched(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _fetched(item) for key, item in value.items()}
    return bytes(value) if isinstance(value, StoredPicture) else value


@functools.cache
def _blank() -> Picture:
    return Picture.of(Image.new("RGB", (64, 64)))
