from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any, Literal

import rlkit
from rlkit.cli.config.base import PATH, BaseConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(kw_only=True)
class SourceConfig:
    revision: str | None = None
    """The model's branch, tag or commit on the hub."""
    trust_remote_code: bool = False
    """Run the Python code that comes with a model."""
    chat_template: str | None = field(default=None, metadata=PATH)
    """In the place of the model's own: a Jinja file, or a model that has one. It is saved with the model."""

    def source_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SourceConfig.__annotations__}


@dataclass(kw_only=True)
class ModelConfig(BaseConfig, SourceConfig):
    model: str = field(default=DEFAULT_MODEL, metadata=PATH)
    """A hub id, or the folder of a model or of a LoRA adapter."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The format of matrix products; auto is bfloat16 where the processor is fast at it."""
    load_in_4bit: bool = False
    """Quantise the model's linear layers, and freeze it. With --lora_r, that is QLoRA."""
    device: str = "auto"
    """A torch device; auto is the GPU if there is one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.only_with(not os.path.isdir(self.model), "a --model on the hub", "revision")

    def build_policy(self, **options: Any) -> rlkit.Policy:
        return self._load(rlkit.Policy, self.model, **options)

    def _load(self, kind: Any, name: str, **options: Any) -> Any:
        from transformers import set_seed

        set_seed(self.seed)
        options |= self.source_options() if name == self.model else self.values("trust_remote_code")
        return kind.from_pretrained(name, **self.values("device", "dtype", "load_in_4bit"), **options)
