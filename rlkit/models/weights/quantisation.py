"""Weights that bitsandbytes holds in 4 or 8 bits. rlkit expands one for each product, and never trains it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import BitsAndBytesConfig

from rlkit.errors import InputError, import_extra

_EXPANDED_AT_LOADING = ("fp8", "mxfp4")


def four_bit(dtype: torch.dtype) -> BitsAndBytesConfig:
    """QLoRA's format: NF4, with the scales quantised too."""
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


def stays_quantised(config: Any, wanted: Any, name: str) -> bool:
    """Whether a checkpoint with this model ``config`` is loaded in few bits. ``wanted`` is a quantisation to apply.

    FP8 and MXFP4 have no backward pass, so ``config`` is set to expand them.
    """
    stored = getattr(config, "quantization_config", None) or {}
    method = stored.get("quant_method", "bitsandbytes")
    if method in _EXPANDED_AT_LOADING and wanted is None:
        config.quantization_config = stored | {"dequantize": True}
        return False
    if method != "bitsandbytes" or not isinstance(wanted, BitsAndBytesConfig | None):
        raise InputError(
            f"{name} would be quantised with {method if stored else type(wanted).__name__}, and rlkit keeps only "
            "bitsandbytes' formats quantised. Use the unquantised checkpoint, with --load_in_4bit true."
        )
    if stored or wanted:
        import_extra("bitsandbytes", "qlora")
    return bool(stored or wanted)


def is_quantised(weight: Tensor | None) -> bool:
    """By its scales: pickling, as for a Ray worker, keeps those and not its class."""
    return hasattr(weight, "quant_state") or hasattr(weight, "SCB")


def dequantised(weight: Any, layer_state: Any) -> Tensor:
    """The whole matrix. An 8-bit layer moves the scales to its own ``state`` in its first ``forward``."""
    functional = import_extra("bitsandbytes.functional", "qlora")
    if hasattr(weight, "quant_state"):
        return functional.dequantize_4bit(weight.data, weight.quant_state)
    return functional.int8_vectorwise_dequant(weight.data, layer_state.SCB if weight.SCB is None else weight.SCB)
