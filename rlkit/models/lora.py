"""LoRA, through peft. Adapters are added into copies, never merged in place: that would wear down a bf16 base."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.errors import InputError, import_extra
from rlkit.models.sharding import whole
from rlkit.models.twin import twin


@dataclass(frozen=True)
class LoRA:
    """A low-rank adapter, under peft's names: its output is scaled by ``alpha / r``. ``seed`` draws its start."""

    r: int = 16
    alpha: float = 32
    target_modules: Sequence[str] | str = "all-linear"
    seed: int = 0

    def add_to(self, model: Any) -> Any:
        peft = import_extra("peft", "lora")
        targets = self.target_modules if isinstance(self.target_modules, str) else list(self.target_modules)
        config = peft.LoraConfig(
            r=self.r,
            lora_alpha=self.alpha,
            target_modules="all-linear" if targets == ["all-linear"] else targets,
            task_type="CAUSAL_LM" if model.can_generate() else "SEQ_CLS",
        )
        try:
            with torch.random.fork_rng(devices=[]):  # peft draws on the CPU, and then moves the adapter.
                torch.default_generator.manual_seed(self.seed)
                return peft.get_peft_model(model, config)
        except ValueError as error:
            raise InputError(f"Cannot add LoRA to {self.target_modules}: {error}") from error


def base_name(adapter_config: str) -> str:
    """The model that a saved adapter belongs to."""
    return json.loads(Path(adapter_config).read_bytes())["base_model_name_or_path"]


def load(model: Any, name: str) -> Any:
    """Put a saved adapter on ``model``, ready to train."""
    return import_extra("peft", "lora").PeftModel.from_pretrained(model, name, is_trainable=True)


def has_adapter(model: Any) -> bool:
    return hasattr(model, "peft_config")


def unwrap(model: Any) -> Any:
    """The ``transformers`` model in a peft model. The adapter's layers are inside it."""
    if not hasattr(model, "get_base_model"):
        return model
    config = model.active_peft_config
    if config.peft_type != "LORA" or config.use_dora or getattr(config, "lora_bias", False):
        raise InputError("Of peft's methods, rlkit trains plain LoRA only: no DoRA, LoRA biases or prompt learning.")
    return model.get_base_model()


def without_adapter_layers(model: nn.Module) -> Any:
    """A twin with the stock modules in the place of peft's: the structure that ``merged_weights`` names."""

    def strip(module: nn.Module) -> None:
        module._modules.update({name: _stock(child) for name, child in module._modules.items() if child is not None})

    return twin(model, strip)


@torch.no_grad()
def merged_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Each parameter of the stock model, with the adapter's change added in fp32."""
    for name, weight in without_adapter_layers(model).named_parameters():
        owner, _, attribute = name.rpartition(".")
        layer: Any = model.get_submodule(owner)
        merged = whole(weight.detach())
        while hasattr(layer, "get_delta_weight"):  # peft nests one layer per adapted parameter of a module
            if attribute == getattr(layer, "parameter_name", "weight") and not layer.merged:
                for adapter in layer.active_adapters:
                    if adapter in layer.r:
                        merged = merged.float() + layer.get_delta_weight(adapter).to(merged.device)
            layer = layer.base_layer
        yield name, merged


def save(model: Any, folder: str | os.PathLike[str], merge: bool) -> None:
    """``save_pretrained``. With ``merge``, a whole model in fp32, where rounding cannot swallow the adapter."""
    if merge and has_adapter(model):
        stock = without_adapter_layers(unwrap(model))
        weights = {name: weight.float().cpu() for name, weight in merged_weights(unwrap(model))}
        copies = {id(old): nn.Parameter(weights[name]) for name, old in stock.named_parameters()}
        for module in stock.modules():
            module._parameters = {name: copies.get(id(old)) for name, old in module._parameters.items()}
        model = stock
    model.save_pretrained(folder)


def _stock(module: Any) -> nn.Module:
    if hasattr(module, "get_base_layer"):
        return module.get_base_layer()
    if isinstance(getattr(module, "modules_to_save", None), nn.ModuleDict):
        return module.modules_to_save[module.active_adapters[0]]
    return module
