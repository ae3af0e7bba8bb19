"""The versions and the hardware, as a bug report needs them."""

from __future__ import annotations

import importlib.metadata
import platform

import torch

from rlkit.models.machine import total_memory

_PACKAGES = """rlkit torch transformers tensordict torchrl peft bitsandbytes triton vllm flash-linear-attention
    mamba-ssm causal-conv1d"""


def describe(device: torch.device, dtype: torch.dtype) -> list[str]:
    versions = [
        f"{name} {x.version}" for name in _PACKAGES.split() for x in importlib.metadata.distributions(name=name)
    ]
    if device.type == "cuda":
        library = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        capability = ".".join(map(str, torch.cuda.get_device_capability(device)))
        hardware = f"{torch.cuda.get_device_name(device)}, capability {capability}, {library}"
    else:
        hardware = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    return [
        f"Python {platform.python_version()} on {platform.platform()}",
        ", ".join(dict.fromkeys(versions)),
        f"{device} ({hardware}), {total_memory(device) / 1e9:.1f} GB, {str(dtype).removeprefix('torch.')}",
    ]
