"""Matches the trained weights in a checkpoint to a model's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rlkit.errors import InputError


def present_names(saved: Mapping[str, Any], weights: Mapping[str, Any], what: str) -> dict[str, str]:
    """For each of ``weights`` that was saved, its name in ``saved``.

    rlkit 0.1.0 loaded some multimodal checkpoints as their text model, under shorter names. Of others it saved the
    towers too, which text gives no gradient. It had no adapters on some mixtures' experts: those keep their start,
    at which they change nothing.
    """
    short = {name: name.replace("language_model.", "") for name in weights}
    found = {name: old for name in weights if (old := name if name in saved else short[name]) in saved}
    multimodal = any(name != shorter for name, shorter in short.items()) or any(".text_model." in x for x in weights)
    missing = [name for name in weights.keys() - found.keys() if not (".experts." in name and ".lora_" in name)]
    surplus = [name for name in saved.keys() - found.values() if not multimodal or "language_model." in name]
    if missing or surplus or any(saved[old].shape != weights[name].shape for name, old in found.items()):
        raise InputError(f"The saved {what} is that of another model.")
    return found
