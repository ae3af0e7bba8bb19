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
    """Replace the model's chat template: a Jinja file, or a model to take it from. It is saved with the model."""

    def source_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SourceConfig.__annotations__}


@dataclass(kw_only=True)
class ModelConfig(BaseConfig, SourceConfig):
    model: str = field(default=DEFAULT_MODEL, metadata=PATH)
    """A Hugging Face hub id, or the folder of a model or of a LoRA adapter."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The compute dtype. auto is bfloat16 where the device is fast at it, float16 on older GPUs, and else float32."""
    load_in_4bit: bool = False
    """Quantise the model's linear layers to 4 bits, and freeze the model. With --lora_r, this is QLoRA."""
    max_pixels: int | None = None
    """An image with more pixels is scaled down. By default, the model's processor decides."""
    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    """Settings of the model's image processor, such as do_image_splitting."""
    device: str = "auto"
    """A torch device; auto is the GPU if there is one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "max_pixels")
        self.only_with(not os.path.isdir(self.model), "a --model on the hub", "revision")

    def model_settings(self) -> dict[str, Any]:
        """For the ``from_pretrained`` of ``model``."""
        return self.values("device", "dtype", "load_in_4bit", "max_pixels", "processor_kwargs") | self.source_options()

    def build_policy(self, **options: Any) -> rlkit.Policy:
        self.seed_generators()
        return rlkit.Policy.from_pretrained(self.model, **self.model_settings() | options)

    def seed_generators(self) -> None:
        """Python's, NumPy's and torch's, from which new weights and users' code may draw."""
        from transformers import set_seed

        set_seed(self.seed)
