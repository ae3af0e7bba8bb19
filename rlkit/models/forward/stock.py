"""Recognises the ``transformers`` modules that compute as Llama's do, which most architectures copy."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.models.llama import modeling_llama as llama

from rlkit.models.forward import operations

_ROTARY = "apply_rotary_pos_emb"
_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu"}


def is_like(module: nn.Module, stock: type[nn.Module]) -> bool:
    """Whether calling ``module`` runs the same code as the ``forward`` of ``stock``."""
    return "forward" not in vars(module) and _code(type(module)) == _code(stock)


class Norm(NamedTuple):
    """``x * rsqrt(mean(x ** 2) + epsilon) * (offset + weight)``. Without a weight, the offset is 1."""

    epsilon: float
    offset: int


class GatedNorm(NamedTuple):
    """An RMS norm of each of ``groups`` parts, with ``silu(gate)`` as a factor before or after it."""

    epsilon: float
    groups: int
    gate_first: bool


def rms_norm(module: nn.Module) -> Norm | GatedNorm | None:
    """The settings of an RMS norm. It is found by trying, since architectures spell it in many ways."""
    own, weights = vars(module), {key: x for key, x in module._parameters.items() if x is not None}
    if "Norm" not in type(module).__name__ or "forward" in own or module._modules or module._buffers:
        return None
    if weights.keys() - {"weight"} or any(weight.ndim != 1 for weight in weights.values()):
        return None
    settings = tuple((name, x) for name, x in own.items() if isinstance(x, int | float | str | tuple | None))
    kind: Any = type(module)
    return _rms_norm(kind, settings, tuple(module._parameters), len(weights["weight"]) if weights else 0)


@functools.cache
@torch.no_grad()
def _rms_norm(
    kind: Any, settings: tuple[tuple[str, Any], ...], keys: tuple[str, ...], size: int
) -> Norm | GatedNorm | None:
    own, module = dict(settings), object.__new__(kind)
    epsilon = own.get("variance_epsilon", own.get("eps"))
    inputs = list(inspect.signature(kind.forward).parameters)[2:]
    if not isinstance(epsilon, float) or inputs not in ([], ["gate"] * bool(size)):
        return None
    weight = torch.arange(size or 96, dtype=torch.float32, device="cpu").cos() * bool(size)
    x = (weight + torch.arange(len(weight), device="cpu")).sin() * weight.new_tensor([[epsilon**0.5], [1e4]])
    vars(module).update(dict.fromkeys(keys) | own | ({"weight": weight} if size else {}))
    try:
        got = module.forward(x, *[gate := 3 * weight.flip(0).expand_as(x)] * len(inputs))
    except (TypeError, AttributeError, ValueError, RuntimeError):
        return None
    if inputs:
        groups = own.get("n_groups") or size // own.get("group_size", size)
        parts = [t.unflatten(-1, (groups, -1)) for t in (x, gate, weight)]
        for first in (False, True):
            if torch.allclose(got, operations.GatedRMSNorm.apply(*parts, epsilon, first).flatten(1), atol=1e-5):
                return GatedNorm(epsilon, groups, first)
        return None
    for offset in (0, 1):
        if torch.allclose(got, torch.rms_norm(x, weight.shape, weight + offset, epsilon), atol=1e-5):
            return Norm(epsilon, offset)
    return None


def gate_activation(module: nn.Module) -> str | None:
    """If ``module`` computes ``down_proj(f(gate_proj(x)) * up_proj(x))``: "silu" or "gelu", the tanh form, for f."""
    return _ACTIVATIONS.get(type(module.act_fn).__name__) if is_like(module, llama.LlamaMLP) else None


def with_fast_rotary(module: nn.Module) -> Callable[..., Any] | None:
    """The ``forward`` of an attention module that applies RoPE as Llama does, with ``operations.rotary`` for that."""
    function = None if "forward" in vars(module) else _with_fast_rotary(type(module).forward)
    return function and types.MethodType(function, module)


@functools.cache
def _with_fast_rotary(forward: Any) -> Any:
    return with_functions(forward, **{_ROTARY: _fast_rotary})


def _fast_rotary(names: dict[str, Any]) -> Any:
    if not _rotates_like_llama(stock := names[_ROTARY]):
        return None

    def rotary(*args: Any, **options: Any) -> Any:
        usual = len(args) == 4 and not options and args[2].ndim == 3 and args[2].shape[-1] == args[0].shape[-1]
        fixed_tables = usual and not (args[2].requires_grad or args[3].requires_grad)
        return operations.rotary(*args) if fixed_tables else stock(*args, **options)

    return rotary


def with_functions(forward: Any, **makers: Callable[[dict[str, Any]], Any]) -> Any:
    """A copy of ``forward`` with globals of its own, so that the user's model keeps the stock ones.

    For each function that it calls, the maker of that name gets its globals, and returns a replacement or ``None``.
    Where nothing is replaced, the result is ``None``.
    """
    forward = inspect.unwrap(forward, stop=_is_foreign)
    if not inspect.isfunction(forward):
        return None
    called = makers.keys() & forward.__code__.co_names & forward.__globals__.keys()
    if not (made := {name: function for name in called if (function := makers[name](forward.__globals__))}):
        return None
    names = forward.__globals__ | made
    new = types.FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    new.__kwdefaults__ = forward.__kwdefaults__
    return new


def _is_foreign(wrapper: Any) -> bool:
    """The stock decorators only rename arguments and pick kernels. Any other may change the result, and must stay."""
    return not getattr(wrapper, "__globals__", {}).get("__name__", "").startswith(("transformers.", "kernels."))


@torch.no_grad()
def _rotates_like_llama(function: Any) -> bool:
    """By trying: with the ``kernels`` package installed, the function is wrapped and its code cannot be read."""
    numbers = torch.arange(96.0, device="cpu").sin().view(4, 1, 3, 8)
    args = numbers[0, None].bfloat16(), numbers[1, None].bfloat16(), numbers[2], numbers[3]
    try:
        torch.testing.assert_close(tuple(function(*args)), operations.rotary(*args))
    except (AssertionError, TypeError, ValueError, IndexError, RuntimeError):
        return False
    return True


def _code(kind: type[nn.Module]) -> object:
    code = getattr(kind.forward, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)
