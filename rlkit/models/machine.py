"""The device and number format that suit this machine."""

from __future__ import annotations

import os

import torch

from rlkit.errors import InputError
from rlkit.memory import memory_limit
from rlkit.models.forward.kernels import cpu_has_fast_bfloat16


def choose_device(device: str | torch.device = "auto") -> torch.device:
    """This process's GPU if there is one, else the CPU. Ranks cannot share Apple's GPU."""
    if device == "auto" and torch.cuda.is_available():
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    elif device == "auto":
        device = "mps" if torch.backends.mps.is_available() and "LOCAL_RANK" not in os.environ else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"Cannot use the device {device!r}: {error}") from error


def choose_dtype(dtype: str | torch.dtype, device: torch.device) -> torch.dtype:
    """The format of matrix products: bfloat16 where the processor has instructions for it; on older GPUs, float16."""
    name = str(dtype).removeprefix("torch.")
    if name == "auto":
        if device.type == "cuda":
            return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        fast = device.type == "mps" or (device.type == "cpu" and cpu_has_fast_bfloat16())
        return torch.bfloat16 if fast else torch.float32
    if name not in ("float32", "bfloat16", "float16"):
        raise InputError(f"The dtype must be auto, float32, bfloat16 or float16, not {name}.")
    return getattr(torch, name)


def total_memory(device: torch.device) -> int:
    """Bytes. Budgets come from the total and not from what is free, so that a run can be repeated exactly."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return torch.mps.recommended_max_memory() if device.type == "mps" else memory_limit()
