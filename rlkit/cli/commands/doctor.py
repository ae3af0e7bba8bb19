"""Check sampling, scoring and the gradient on this device against plain transformers, for a bug report."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from rlkit.cli.config.model import SourceConfig
from rlkit.errors import InputError, RunError


@dataclass(kw_only=True)
class Config(SourceConfig):
    models: list[str] = field(default_factory=list, metadata={"positional": True})
    """Hub ids or folders. By default, small random models of each kind, which need no download."""
    device: str = "auto"
    """A torch device; auto is the GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The format of matrix products; auto is the one that a run would take."""
    load_in_4bit: bool = False
    """Quantise the model's linear layers, as for QLoRA."""

    def __post_init__(self) -> None:
        if not self.models and (self.load_in_4bit or any(self.source_options().values())):
            raise InputError("Only --device and --dtype apply without a model. Name one: rlkit doctor MODEL.")


def main(config: Config) -> None:
    from transformers.utils.logging import disable_progress_bar

    from rlkit.doctor import checks, patients, system  # They import torch.
    from rlkit.models.machine import choose_device, choose_dtype

    if not config.models:
        disable_progress_bar()
    device = choose_device(config.device)
    dtype = choose_dtype(config.dtype, device)
    print(*system.describe(device, dtype), sep="\n", flush=True)
    options = config.source_options() | {"load_in_4bit": config.load_in_4bit}
    named = [patients.saved(name, device, dtype, **options) for name in config.models]
    failed = []
    for patient in named or patients.built_in(device, dtype):
        print(f"\n{patient.name}", flush=True)
        for finding in checks.examine(patient):
            print(f"  {finding}", flush=True)
            if finding.passed is False:
                failed.append(f"{patient.name}: {finding.name}")
    if failed:
        raise RunError("\n  ".join(["These checks failed. Put all of this output in a bug report.", *failed]))
    print("\nAll checks passed.")
