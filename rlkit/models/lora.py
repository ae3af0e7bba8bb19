"""LoRA, through peft: new adapters and saved ones. ``adapter_layers`` says how they are run."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rlkit.errors import InputError, import_extra
from rlkit.models.multimodal import frozen_weights, modules_of


@dataclass(frozen=True)
class LoRA:
    """A low-rank adapter, under peft's names: its output is scaled by ``alpha / r``. ``seed`` initialises it.

    ``"all-linear"`` is every linear layer of the text model except the LM head, and MoE experts. A vision
    tower and its connector are left out, unless the model is loaded with ``train_vision``. So is a Mamba layer's
    output, since the fused kernel that plain ``transformers`` trains with would skip its adapter.
    """

    r: int = 16
    alpha: float = 32
    target_modules: Sequence[str] | str = "all-linear"
    seed: int = 0

    def add_to(self, model: Any, train_vision: bool = False) -> Any:
        peft = import_extra("peft", "lora")
        targets = self.target_modules if isinstance(self.target_modules, str) else list(self.target_modules)
        everything = targets in ("all-linear", ["all-linear"])
        left_out = [*modules_of(model, frozen_weights(model, train_vision)), *_read_by_mamba(model) * everything]
        left_out += [name for name, x in model.named_modules() if everything and _only_looks_linear(name, x)]
        unused = "|".join(map(re.escape, left_out))
        experts = {
            ".".join(name.split(".")[-2:])
            for name, weight in model.named_parameters()
            if everything and weight.ndim == 3 and ".experts." in name
        }
        config = peft.LoraConfig(
            r=self.r,
            lora_alpha=self.alpha,
            target_modules="all-linear" if everything else targets,
            target_parameters=sorted(experts) or None,
            exclude_modules=rf"({unused})(\..*)?" if unused else None,
            task_type="CAUSAL_LM" if model.can_generate() else "SEQ_CLS",
        )
        try:
            with torch.random.fork_rng(devices=[]):  # peft draws on the CPU, and then moves the adapter.
                torch.default_generator.manual_seed(self.seed)
                return peft.get_peft_model(model, config)
        except ValueError as error:
            raise InputError(f"Cannot add LoRA to {self.target_modules}: {error}") from error


class SavedAdapter:
    """An adapter in peft's format, in a folder or on the hub. ``hub`` says how to find it."""

    def __init__(self, name: str, **hub: Any) -> None:
        self._peft, self.name, self._hub = import_extra("peft", "lora"), name, hub
        self.config = self._peft.PeftConfig.from_pretrained(name, **hub)
        _check_method(self.config)
        if not self.config.base_model_name_or_path:
            raise InputError(f'The adapter {name} names no model. Set "base_model_name_or_path" in its config.')
        weights = self._peft.load_peft_weights(name, "cpu", **hub)
        self.shapes = {key: weight.shape for key, weight in weights.items()}
        self.dtypes = {weight.dtype for key, weight in weights.items() if "lora_" in key}
        self.scores = self.config.task_type == "SEQ_CLS"

    @property
    def is_multimodal(self) -> bool:
        """Whether it was made on a model that has its text model as a part."""
        return any(re.search(r"\.(language|text)_model\.", key) for key in self.shapes)

    def put_on(self, model: Any) -> Any:
        """The peft model, ready to train. The vocabulary takes the size that the adapter was trained with."""
        tables = (model.get_input_embeddings(), model.get_output_embeddings())
        names = "|".join(re.escape(name.rpartition(".")[2]) for name, m in model.named_modules() if m in tables)
        whole = rf"\.({names})(\.token_adapter)?(\.base_layer)?\.weight$"
        rows = max((shape[0] for key, shape in self.shapes.items() if re.search(whole, key)), default=None)
        if rows not in (None, len(tables[0].weight)):
            model.resize_token_embeddings(rows, mean_resizing=False)
        renames = getattr(model, "_checkpoint_conversion_mapping", None)
        try:
            adapted = self._peft.PeftModel.from_pretrained(model, self.name, is_trainable=True, **self._hub)
            # That only warns of weights that it has left out. This call returns them.
            report = adapted.load_adapter(self.name, "default", True, key_mapping=renames, **self._hub)
            unused = [key for key in report.unexpected_keys if ".lora_" in key]  # Resized tables are saved twice.
            fault = next(iter([*unused, *report.missing_keys]), None)
            fault = fault and f"only one of them has {fault}"
        except (RuntimeError, KeyError, ValueError) as error:
            fault = str(error)
        if fault:
            raise InputError(f"The adapter {self.name} does not fit {type(model).__name__}: {fault}")
        return adapted


def _only_looks_linear(name: str, module: Any) -> bool:
    """Some subclasses return more than one product. Other layers are never called: their owner reads their weight."""
    odd = type(module).__name__.endswith(("Router", "GroupedLinear")) or name.endswith(".router.classifier")
    return odd and isinstance(module, torch.nn.Linear)


def has_adapter(model: Any) -> bool:
    return hasattr(model, "peft_config")


def unwrap(model: Any) -> Any:
    """The ``transformers`` model in a peft model. The adapter's layers are inside it."""
    if not hasattr(model, "get_base_model"):
        return model
    _check_method(model.active_peft_config)
    return model.get_base_model()


def check_layers(model: Any) -> None:
    """peft adds variants of LoRA over time. Each changes what a layer computes."""
    for name, module in model.named_modules():
        if variants := vars(module).get("lora_variant"):
            kind = type(next(iter(variants.values()))).__name__
            raise InputError(f"Of peft's methods, rlkit trains plain LoRA only, and {name} has a {kind}.")


def _read_by_mamba(model: Any) -> list[str]:
    mixers = [name for name, module in model.named_modules() if {"A_log", "D"} <= module._parameters.keys()]
    return [f"{name}.{layer}" for name in mixers for layer in ("out_proj", "dt_proj")]


def _check_method(config: Any) -> None:
    if config.peft_type != "LORA" or config.use_dora or config.lora_bias or config.layer_replication:
        raise InputError("rlkit trains plain LoRA only: no DoRA, LoRA biases, replicated layers or prompt learning.")
