"""Faster forms of a snapshot's modules, without autograd. With few rows, each call counts."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.models import kernels
from rlkit.models.stock import is_like, is_rms_norm, is_swiglu, with_fast_rotary


def speed_up(module: Any) -> None:
    """Set the module's ``forward``, parents first. The weights of linear layers come from ``kernels.pack``."""
    weights, children = module._parameters, module._modules
    if is_like(module, nn.Linear):
        module.forward = lambda x: kernels.linear(x, weights["weight"], weights["bias"])
    elif is_rms_norm(module):
        epsilon = module.variance_epsilon
        module.forward = lambda x: torch.rms_norm(x, x.shape[-1:], weights["weight"], epsilon)
    elif is_swiglu(module) and all(is_like(children[name], nn.Linear) for name in ("gate_proj", "up_proj")):
        gate, up, down = children["gate_proj"]._parameters, children["up_proj"]._parameters, children["down_proj"]
        module.forward = lambda x: down.forward(
            kernels.gated_linear(x, gate["weight"], gate["bias"], up["weight"], up["bias"])
        )
    elif forward := with_fast_rotary(module):
        module.forward = forward


class Joined:
    """An attention module's query, key and value layers as one product, on a CPU."""

    def __init__(self, layers: list[Any]) -> None:
        self.layers = layers
        self.weight: Any = None
        self.bias: Tensor | None = None
        self._sizes = [layer.out_features for layer in layers]
        self._input: Tensor | None = None

    @classmethod
    def of(cls, module: nn.Module) -> Joined | None:
        layers: list[Any] = [module._modules.get(name) for name in ("q_proj", "k_proj", "v_proj")]
        if not (with_fast_rotary(module) and all(x is not None and is_like(x, nn.Linear) for x in layers)):
            return None
        alike = len({(layer.in_features, layer.bias is None) for layer in layers}) == 1
        return cls(layers) if alike and layers[0].weight.is_cpu else None

    def install(self) -> None:
        for number, layer in enumerate(self.layers):
            layer.forward = functools.partial(self._output, number)

    def pack(self) -> None:
        """Take the layers' weights from them."""
        weight, biases = torch.cat([layer.weight for layer in self.layers]), [layer.bias for layer in self.layers]
        self.weight, self.bias = kernels.pack(weight, weight.dtype), None if biases[0] is None else torch.cat(biases)
        for layer in self.layers:
            layer.weight = None

    def _output(self, number: int, x: Tensor) -> Tensor:
        if x is not self._input:
            self._input, self._outputs = x, kernels.linear(x, self.weight, self.bias).split(self._sizes, -1)
        output = self._outputs[number]
        if number == len(self.layers) - 1:
            self._input, self._outputs = None, ()
        return output
