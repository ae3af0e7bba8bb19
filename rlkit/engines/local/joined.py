"""Fewer and larger products for decoding on a CPU. With few rows, each call counts."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlkit.models.forward import kernels
from rlkit.models.forward.stock import is_like, with_fast_rotary
from rlkit.models.weights.adapter_layers import AdaptedLinear


class Joined:
    """An attention module's query, key and value layers as one product, and their adapters as two more."""

    def __init__(self, layers: list[Any]) -> None:
        self.layers = layers
        self._adapted = isinstance(layers[0], AdaptedLinear)
        self.bases = [layer.base_layer for layer in layers] if self._adapted else layers
        self.weight: Any = None
        self._sizes = [layer.out_features for layer in self.bases]
        self._input: Tensor | None = None

    @classmethod
    def of(cls, module: nn.Module) -> Joined | None:
        layers: list[Any] = [module._modules.get(name) for name in ("q_proj", "k_proj", "v_proj")]
        if None in layers or len(set(map(type, layers))) > 1 or not with_fast_rotary(module):
            return None
        bases = [layer._modules.get("base_layer", layer) for layer in layers]
        if not all(is_like(base, nn.Linear) for base in bases):
            return None
        return cls(layers) if len({(base.in_features, base.bias is None) for base in bases}) == 1 else None

    def install(self) -> None:
        for number, layer in enumerate(self.layers):
            layer.forward = functools.partial(self._output, number)

    def pack(self) -> None:
        """Take the layers' weights from them."""
        weight, biases = torch.cat([base.weight for base in self.bases]), [base.bias for base in self.bases]
        self.weight, self._bias = kernels.pack(weight, weight.dtype), None if biases[0] is None else torch.cat(biases)
        for base in self.bases:
            base.weight = None
        if self._adapted:
            self._down = torch.cat([layer.down.weight for layer in self.layers])
            self._up = torch.block_diag(*(layer.up.weight * layer.scale for layer in self.layers))

    def _output(self, number: int, x: Tensor) -> Tensor:
        if x is not self._input:
            if self._adapted:
                joined = kernels.linear_onto(F.linear(F.linear(x, self._down), self._up), x, self.weight, self._bias)
            else:
                joined = kernels.linear(x, self.weight, self._bias)
            self._input, self._outputs = x, joined.split(self._sizes, -1)
        output = self._outputs[number]
        if number == len(self.layers) - 1:
            self._input, self._outputs = None, ()
        return output
