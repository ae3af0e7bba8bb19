from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

import rlkit
from rlkit.cli.config.base import PATH, BaseConfig


@dataclass(kw_only=True)
class ModelConfig(BaseConfig):
    model: str = field(default="HuggingFaceTB/SmolLM2-135M-Instruct", metadata=PATH)
    """A hub id, or the folder of a model or of a LoRA adapter."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The format of matrix products; auto is bfloat16 where the processor is fast at it."""
    device: str = "auto"
    """A torch device; auto is the GPU if there is one."""

    def build_policy(self, **options: Any) -> rlkit.Policy:
        return self._load(rlkit.Policy, self.model, **options)

    def _load(self, kind: Any, name: str, **options: Any) -> Any:
        from transformers import set_seed

        set_seed(self.seed)
        return kind.from_pretrained(name, device=self.device, dtype=self.dtype, **options)
