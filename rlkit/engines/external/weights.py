"""A policy's weights in the forms that external engines take."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from rlkit.errors import RunError, import_extra
from rlkit.models import Policy
from rlkit.models.export import adapter_state, stock_view
from rlkit.models.lora import has_adapter
from rlkit.models.multimodal import tower_weights
from rlkit.models.weights.adapter_layers import AdaptedLinear
from rlkit.models.weights.view import named_values

Weights = Iterable[tuple[str, Tensor]]
_BUCKET_BYTES = 2**30
_PEFT = "base_model.model."


def adapter_rank(policy: Policy) -> int | None:
    """The rank of an adapter that can go alone: one rank and scale, in the text layers, and nothing else trained."""
    if not has_adapter(policy.model):
        return None
    config, model = policy.model.active_peft_config, policy.causal_lm
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    plain = all(".lora_A." in name or ".lora_B." in name for name in trained)
    targets = [module for module in model.modules() if hasattr(module, "lora_A")]
    linear = all(isinstance(m.get_base_layer(), nn.Linear) and m is not model.get_output_embeddings() for m in targets)
    towers = set(tower_weights(model))  # Servers ignore an adapter there.
    linear = linear and not any(m.get_base_layer().weight in towers for m in targets)
    return config.r if plain and linear and not (config.rank_pattern or config.alpha_pattern) else None


def model_weights(policy: Policy, merged: bool = True) -> Iterator[tuple[str, Tensor]]:
    """The whole model in the policy's dtype: with any adapter added in, or the frozen model under it.

    It has the names and shapes of a checkpoint, where experts are not fused as they are in memory.
    """
    stock = stock_view(policy.weights)
    weights = named_values(stock) if merged else _frozen_weights(policy)
    for _, layer in itertools.groupby(
        itertools.chain(weights, _saved_buffers(stock)), lambda pair: re.sub(r"(\.\d+)\..*", r"\1", pair[0])
    ):
        yield from revert_weight_conversion(stock, dict(layer)).items()


def _saved_buffers(model: nn.Module) -> Weights:
    """Those that a checkpoint holds, such as a router's bias. An engine that starts without one has no other source."""
    for prefix, module in model.named_modules():
        for name, buffer in module.named_buffers(prefix, recurse=False):
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                yield name, buffer


def _frozen_weights(policy: Policy) -> Weights:
    view = policy.weights.view()
    for module in list(view.modules()):
        module._modules.update({k: x.base_layer for k, x in module._modules.items() if isinstance(x, AdaptedLinear)})
    return named_values(view)


def buckets(weights: Weights) -> Iterator[dict[str, Tensor]]:
    """About a gigabyte at a time, so that no second copy of the model is ever held."""
    bucket: dict[str, Tensor] = {}
    for name, weight in weights:
        bucket[name] = weight.contiguous()
        if sum(tensor.nbytes for tensor in bucket.values()) >= _BUCKET_BYTES:
            yield bucket
            bucket = {}
    if bucket:
        yield bucket


def write_config(policy: Policy, folder: Path) -> None:
    config = stock_view(policy.weights).config
    config.architectures = config.architectures or [type(policy.causal_lm).__name__]
    config.save_pretrained(folder)


def write_model(policy: Policy, weights: Weights, folder: Path) -> None:
    write_config(policy, folder)
    for number, bucket in enumerate(buckets(weights)):
        _write(bucket, folder / f"model-{number:05}.safetensors")


def write_adapter(policy: Policy, folder: Path) -> None:
    """In peft's format. Its ``save_pretrained`` would ask the hub about the base model at every update."""
    trained = adapter_state(policy.model, policy.weights)
    state = import_extra("peft", "lora").get_peft_model_state_dict(
        policy.model, trained, policy.model.active_adapter, save_embedding_layers=False
    )
    policy.model.active_peft_config.save_pretrained(folder)
    stock = stock_view(policy.weights)
    _write({_as_in_checkpoint(stock, key): x for key, x in state.items()}, folder / "adapter_model.safetensors")


def _as_in_checkpoint(stock: Any, key: str) -> str:
    """A server ignores an adapter on layers that it has no name for, as when Qwen3.5 was loaded as its text model."""
    layer, _, own = key.removeprefix(_PEFT).partition(".lora_")
    weight = stock.get_submodule(layer)._parameters.get("weight")
    name, *others = revert_weight_conversion(stock, {f"{layer}.weight": torch.empty_like(weight, device="meta")})
    return key if others else f"{_PEFT}{name.removesuffix('.weight')}.lora_{own}"


def _write(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, {"format": "pt"})
    except Exception as error:  # safetensors has its own class for a full disk
        raise RunError(f"Cannot write the engine's weights to {path}: {error}") from error
