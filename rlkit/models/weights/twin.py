"""A second tree of modules over the same parameters.

rlkit runs a model with its own attention, without dropout, and with a few faster operations. It does so on
a twin, made for the call, so that the user's model stays exactly as it was given.
"""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

_MOST_WRAPPERS = 8
"""How deep a patched ``forward`` is searched for its module. A function may refer to itself."""


def twin(
    model: nn.Module, adapt: Callable[[Any], None] | None = None, /, checkpointing: bool = True, **settings: Any
) -> Any:
    """Copy the modules of ``model`` in eval mode. What was compiled runs uncompiled in the copy.

    Args:
        model: Its parameters and hooks are shared with the copy.
        adapt: Called on each copied module, children first. It may set the module's ``forward``.
        checkpointing: False switches activation checkpointing off, for a twin that has no backward pass.
        settings: Values for the copy's config.
    """
    configs: dict[int, PreTrainedConfig] = {}
    copies: dict[int, nn.Module] = {}

    def configure(config: PreTrainedConfig) -> PreTrainedConfig:
        if id(config) not in configs:
            new = configs[id(config)] = copy.copy(config)
            for name in config.sub_configs:  # A multimodal wrapper builds its masks by its text model's config.
                if isinstance(inner := vars(config).get(name), PreTrainedConfig):
                    vars(new)[name] = configure(inner)
            vars(new).update(settings)
        return configs[id(config)]

    def build(module: nn.Module) -> nn.Module:
        module = module._modules.get("_orig_mod", module)  # type: ignore[assignment]
        new: Any = object.__new__(type(module))
        copies[id(module)], state = new, vars(new)
        state.update(vars(module), training=False)
        state.pop("_compiled_call_impl", None)  # It calls the original module.
        state["_modules"] = {name: None if child is None else build(child) for name, child in module._modules.items()}
        # A forward pass may add to these two: dynamic RoPE, and transformers' recording of outputs.
        state["_buffers"], state["_forward_hooks"] = module._buffers.copy(), module._forward_hooks.copy()
        if isinstance(config := state.get("config"), PreTrainedConfig):
            state["config"] = configure(config)
        if getattr(state.get("forward"), "func", None) is checkpoint:  # That of an earlier twin.
            state["forward"] = state["forward"].args[0]
        if "forward" in state:
            state.update({name: _rebound(value, copies) for name, value in state.items() if callable(value)})
            if state["forward"] == types.MethodType(type(new).forward, new):
                del state["forward"]
        if adapt is not None:
            adapt(new)
        if isinstance(new, GradientCheckpointingLayer) and not checkpointing:
            new.gradient_checkpointing = False
        elif isinstance(new, GradientCheckpointingLayer) and new.gradient_checkpointing:
            # transformers checkpoints only in training mode, which would also switch dropout on.
            state["forward"] = functools.partial(checkpoint, new.forward, use_reentrant=False)
        return new

    return build(model)


def twin_with(model: nn.Module, weights: Mapping[Tensor, Tensor]) -> Any:
    """A twin without a backward pass, in which each key of ``weights`` is replaced by its value."""

    def replace(module: Any) -> None:
        module._parameters = {name: weights.get(weight, weight) for name, weight in module._parameters.items()}

    return twin(model, replace, checkpointing=False)


def with_children(model: nn.Module, part: nn.Module, children: Mapping[str, nn.Module | None]) -> Any:
    """``model``, with other ``children`` in ``part``. Only the modules on the way there are copied."""
    new: Any = object.__new__(type(model))
    vars(new).update({name: copy.copy(x) if "hooks" in name else x for name, x in vars(model).items()})
    new._modules = dict(children if model is part else model._modules)
    for name, child in model.named_children():
        if part in child.modules():
            new._modules[name] = with_children(child, part, children)
    return new


def _rebound(value: Any, copies: dict[int, nn.Module], depth: int = _MOST_WRAPPERS) -> Any:
    """``value`` with the ``copies`` in the place of the modules that it holds.

    Libraries patch an instance's ``forward`` with a bound method, a partial or a closure. Left as it is, that would
    compute with the original module's weights.
    """

    def each(values: Any) -> list[Any]:
        return [_rebound(item, copies, depth - 1) for item in values]

    if isinstance(value, nn.Module) or not depth:
        return copies.get(id(value), value)
    if isinstance(value, types.MethodType):
        return types.MethodType(*each([value.__func__, value.__self__]))
    if isinstance(value, functools.partial):
        keywords = dict(zip(value.keywords, each(value.keywords.values()), strict=True))
        return functools.partial(_rebound(value.func, copies, depth - 1), *each(value.args), **keywords)
    if not isinstance(value, types.FunctionType):
        return value
    if compiled := getattr(value, "_torchdynamo_orig_callable", None):
        return _rebound(compiled, copies, depth - 1)
    cells = [cell for cell in value.__closure__ or () if cell != types.CellType()]  # Not those that are still empty.
    old = [*(cell.cell_contents for cell in cells), *(value.__defaults__ or ())]
    new = each(old)
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    changed = {id(cell): types.CellType(b) for cell, a, b in zip(cells, old, new, strict=False) if a is not b}
    closure = tuple(changed.get(id(cell), cell) for cell in value.__closure__ or ())
    function = types.FunctionType(value.__code__, value.__globals__, None, tuple(new[len(cells) :]), closure)
    function.__kwdefaults__ = value.__kwdefaults__
    return function
