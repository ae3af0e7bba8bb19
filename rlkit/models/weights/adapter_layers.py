"""What each of peft's LoRA layers does, in the two forms that rlkit runs: a product of its own, or a changed weight."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlkit.models.forward import operations

Change = Callable[[Tensor], Tensor]
"""From a float32 weight to that weight with an adapter added in."""


class AdaptedLinear(nn.Module):
    """A linear layer beside its low-rank adapter.

    The adapter's output is added before the product is rounded. Added afterwards, as peft does, an output below half a
    unit in the last place of a bfloat16 number would vanish.
    """

    _modules: dict[str, Any]
    scale: float

    @classmethod
    def of(cls, layer: Any, adapter: str) -> AdaptedLinear:
        """Turn a twin of peft's layer into one of these. Its hooks stay."""
        modules = {"base_layer": layer.base_layer, "down": layer.lora_A[adapter], "up": layer.lora_B[adapter]}
        vars(layer).update(_modules=modules, scale=layer.scaling[adapter])
        layer.__class__ = cls
        return layer

    @property
    def weight(self) -> Tensor:
        """Some models read a layer's dtype or device from it."""
        return self._modules["up"].weight

    def forward(self, x: Tensor) -> Tensor:
        base, down, up = (layer._parameters for layer in self._modules.values())
        rows = x.flatten(0, -2).to((first := down["weight"]).dtype)
        low = operations.linear(rows, first, None)
        if low.dtype == torch.float32:  # Nothing is lost by adding afterwards, which saves a pass over the output.
            out = operations.frozen_linear(rows, self._matrix, base["bias"]).addmm_(
                low, up["weight"].T, alpha=self.scale
            )
        else:
            out = operations.frozen_linear(rows, self._matrix, base["bias"], F.linear(low * self.scale, up["weight"]))
        return out.unflatten(0, x.shape[:-1])

    def _matrix(self) -> Tensor:
        weight = (base := self._modules["base_layer"])._parameters["weight"]
        return weight.T if isinstance(base, Conv1D) else weight


def unwrapped(layer: Any, merge: bool) -> tuple[nn.Module, list[tuple[str, Change]]] | None:
    """For one of peft's wrappers: the module that takes its place, and the changes to that module's weights."""
    if not type(layer).__module__.startswith("peft."):
        return None
    children = layer._modules
    if "token_adapter" in children:  # Already unwrapped: children come first.
        return children["token_adapter"], []
    if "modules_to_save" in children:
        active = [name for name in layer.active_adapters if name in layer.modules_to_save]
        return layer.modules_to_save[active[0]] if active and not layer.disable_adapters else layer.original_module, []
    if (base := children.get("base_layer")) is None:
        return None
    names = [] if layer.disable_adapters or layer.merged else layer.active_adapters
    if hasattr(layer, "trainable_tokens_delta"):
        names = [name for name in names if name in layer.trainable_tokens_delta]
        return base, [("weight", functools.partial(_with_rows, layer, name)) for name in names]
    names = [name for name in names if name in layer.r]
    key, is_linear = vars(layer).get("parameter_name"), type(base) in (nn.Linear, Conv1D)
    if not (merge or key) and is_linear and len(names) == 1 and base._parameters.is_frozen("weight"):
        return AdaptedLinear.of(layer, names[0]), []
    return base, [(key or "weight", functools.partial(_with_delta, layer, name)) for name in names]


def _with_delta(layer: Any, adapter: str, weight: Tensor) -> Tensor:
    return weight + layer.get_delta_weight(adapter).to(weight.device)


def _with_rows(layer: Any, adapter: str, weight: Tensor) -> Tensor:
    tokens = torch.tensor(layer.token_indices[adapter], device=weight.device)
    return weight.index_copy(0, tokens, layer.trainable_tokens_delta[adapter].to(weight))
