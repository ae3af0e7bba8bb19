"""Nested data in one safetensors file, with its structure as JSON inside. Loading runs no code."""

from __future__ import annotations

import base64
import datetime
import decimal
import functools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit import atomic
from rlkit.data.batch import as_column, check_rows, leaves
from rlkit.errors import InputError
from rlkit.model_input import Media
from rlkit.pictures import Picture

BATCH_VERSION = 2
_STRUCTURE = "structure"

# Values that data files hold and JSON does not: tag -> (type, to text, from text). A datetime is also a date.
_AS_TEXT: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "bytes": (bytes, lambda value: base64.b64encode(value).decode(), base64.b64decode),
    "datetime": (datetime.datetime, str, datetime.datetime.fromisoformat),
    "date": (datetime.date, str, datetime.date.fromisoformat),
    "time": (datetime.time, str, datetime.time.fromisoformat),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
}


def save_state(state: Any, path: str | os.PathLike[str], kind: str, version: int) -> None:
    """Write dicts, lists, tuples, sets, plain values, pictures, tensors and batches, whole or not at all.

    ``kind`` and ``version`` name the format; ``load_state`` checks them.
    """
    tensors: dict[str, Tensor] = {}
    structure = json.dumps(_encode(state, tensors, set()))
    # Not in the header, which safetensors limits to 100 MB.
    tensors[_STRUCTURE] = torch.frombuffer(bytearray(structure.encode()), dtype=torch.uint8)
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with atomic.replacing(path) as partial:
            safetensors.torch.save_file(tensors, partial, {"kind": f"rlkit {kind}", "version": str(version)})
    except safetensors.SafetensorError as error:
        raise OSError(f"Could not write {path}: {error}") from error


def load_state(path: str | os.PathLike[str], kind: str, version: int, *, copy: bool = True) -> Any:
    """Read what ``save_state`` wrote with this ``kind``, at this ``version`` or an older one.

    Without ``copy``, tensors are mapped from the file, and take memory only as they are read.
    """
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if header.get("kind") != f"rlkit {kind}":
                raise InputError(f"{path} is not an rlkit {kind}.")
            if int(header["version"]) > version:
                raise InputError(
                    f"{path} has {kind} format {header['version']}; this rlkit reads up to {version}. Upgrade rlkit."
                )
            structure = json.loads(file.get_tensor(_STRUCTURE).numpy().tobytes())
            picture = functools.cache(lambda name, *size: Picture(file.get_tensor(name).numpy().tobytes(), size))
            return _decode(structure, lambda x: file.get_tensor(x).clone() if copy else file.get_tensor(x), picture)
    except (safetensors.SafetensorError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is damaged, or not an rlkit {kind}: {error}") from error


def save_batch(batch: TensorDict, path: str | os.PathLike[str]) -> None:
    """Write a batch, with its strings and other columns, to one file."""
    save_state(batch, path, "batch", BATCH_VERSION)


def load_batch(path: str | os.PathLike[str]) -> TensorDict:
    """Read a batch that ``save_batch`` wrote."""
    batch = load_state(path, "batch", BATCH_VERSION)
    check_rows(batch)
    return batch


def _encode(value: Any, tensors: dict[str, Tensor], storages: set[int]) -> Any:
    """JSON in which every object is ``{tag: content}``, so that no user's dict can be taken for a tag."""

    def each(items: Any) -> list[Any]:
        return [_encode(item, tensors, storages) for item in items]

    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Tensor | np.ndarray):
        tensor = torch.as_tensor(value).detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        name = str(len(tensors))
        tensors[name] = tensor.clone() if storage in storages else tensor  # safetensors refuses shared memory
        storages.add(storage)
        return {"tensor" if isinstance(value, Tensor) else "array": name}
    if isinstance(value, Picture):
        if (name := value.digest.hex()) not in tensors:
            tensors[name] = torch.frombuffer(bytearray(value.data), dtype=torch.uint8)
        return {"picture": [name, *value.size]}
    if isinstance(value, Media):
        return {"media": each([value.start, value.stop, value.digest, value.data])}
    if isinstance(value, TensorDict):
        fields = {key: leaf if isinstance(leaf, Tensor) else leaf.tolist() for key, leaf in leaves(value).items()}
        return {"batch": each([len(value), fields])}
    if isinstance(value, Mapping):
        return {"dict": [each(pair) for pair in value.items()]}
    if isinstance(value, list):
        return each(value)
    if isinstance(value, tuple | set):
        return {"tuple" if isinstance(value, tuple) else "set": each(value)}
    for tag, (kind, to_text, _) in _AS_TEXT.items():
        if isinstance(value, kind):
            return {tag: to_text(value)}
    raise InputError(f"Cannot save a {type(value).__name__} ({value!r:.80}). Use plain values, lists and dicts.")


def _decode(value: Any, tensor: Callable[[str], Tensor], picture: Callable[..., Picture]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensor, picture) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag in ("tensor", "array"):
        return tensor(content) if tag == "tensor" else tensor(content).numpy()
    if tag in _AS_TEXT:
        return _AS_TEXT[tag][2](content)
    items = _decode(content, tensor, picture)
    if tag in ("picture", "media"):
        return picture(*items) if tag == "picture" else Media(*items)
    if tag != "batch":
        return {"dict": dict, "tuple": tuple, "set": set}[tag](items)
    batch = TensorDict(batch_size=[items[0]])
    for key, leaf in items[1].items():
        if isinstance(leaf, Tensor) or leaf:
            batch[key] = leaf if isinstance(leaf, Tensor) else as_column(leaf)
    return batch
