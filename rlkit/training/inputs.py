"""What a run depends on and its checkpoints do not hold: the base model, held-out data, and the user's code."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn

from rlkit.distributed import sharding
from rlkit.errors import InputError
from rlkit.run_folder import RunFolder
from rlkit.training.checkpoints import checksum

logger = logging.getLogger(__name__)

_SAMPLED = 4096

Digests = dict[str, dict[str, str]]
"""Under ``fixed``, a digest by flag; under ``code``, one by file name."""


def model_digests(model: Any, as_loaded: bool) -> dict[str, str]:
    """The same in any number format and on any number of ranks, from a sample of each matrix. All ranks must call it.

    Trained weights come back from the checkpoint. They tell which model this is only ``as_loaded``: before any
    training, and apart from what may be new and random.
    """
    body = model.backbone.body
    embeddings = {id(module.weight) for module in body.modules() if isinstance(module, nn.Embedding)}
    found: dict[bool, list[str]] = {False: [], True: []}
    for name, weight in body.named_parameters():
        new = weight.requires_grad and ("lora_" in name or id(weight) in embeddings)
        if weight.ndim > 1 and not new and (as_loaded or not weight.requires_grad):
            values = sharding.whole(weight.detach()).flatten()
            sample = values[:: len(values) // _SAMPLED + 1].to("cpu", torch.bfloat16).contiguous()
            found[weight.requires_grad].append(xxhash.xxh3_64_hexdigest(sample.view(torch.uint8).numpy().tobytes()))
    names = {False: "model/frozen", True: "model/trained"}
    return {names[kind]: xxhash.xxh3_64_hexdigest(" ".join(sorted(x)).encode()) for kind, x in found.items() if x}


def code_digests(files: Iterable[str | os.PathLike[str]]) -> dict[str, str]:
    """By the file's name alone, so that a run can move with its code."""
    digests: dict[str, str] = {}
    for path in dict.fromkeys(Path(file).expanduser().absolute() for file in files):
        if path.is_file():
            digests[path.name] = digests.get(path.name, "") + checksum(path)
    return digests


def compared(folder: RunFolder, config: Mapping[str, Any], now: Digests) -> Digests:
    """Refuse a changed fixed input, and warn of changed code. Returns what to save."""
    if not (saved := folder.saved_inputs() or {}):
        _compare_names(folder.saved_config(), config)
    merged = {}
    for kind in ("fixed", "code"):
        before = saved.get(kind, {})
        for name in (name for name, digest in now[kind].items() if before.get(name, digest) != digest):
            if kind == "fixed":
                raise _changed(name.partition("/")[0])
            logger.warning("%s has changed since the run last started. Rewards before and after may differ.", name)
        merged[kind] = before | now[kind]
    return merged


def _compare_names(saved_config: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    """For a run of version 0.1.0, which saved no digests."""
    for flag in ("model", "eval_data"):
        names = [settings.get(flag) for settings in (saved_config, config)]
        if all(names) and len({os.path.abspath(x) if isinstance(x, str) else json.dumps(x) for x in names}) > 1:
            raise _changed(flag, f"It was {names[0]}; if that has only moved, edit the run's config.yaml. ")


def _changed(flag: str, detail: str = "") -> InputError:
    return InputError(f"--{flag} is not what this run began with. {detail}Put it back as it was, or start a new run.")
