"""Routing replay: an engine records the experts that each token was sent to, and the learner sends it to the same.

Every router ends in a ``topk``. Only that call's choice is read or replaced, so the gates are the router's own code, at
the learner's weights, and have their gradient. A choice is stored as the expert's number plus 1; 0 leaves it open.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlkit.errors import InputError
from rlkit.model_input import ModelInput, token_ids
from rlkit.models.forward.cache_shape import CacheShape
from rlkit.models.forward.tree import PrefixTree
from rlkit.models.weights.view import Weights

Choices = NDArray[np.int16]
"""``[tokens, routers, k]``."""

IN_CACHE = (-1, "experts")
"""The choices are kept with a token's keys and values, as the bits of numbers in their format."""
_BITS = {2: torch.int16, 4: torch.int32}


class Routers(NamedTuple):
    """A model's routers, by their names in its body. Each picks ``k`` of ``experts``."""

    names: tuple[str, ...]
    k: int
    experts: int

    def of_layers(self, chosen: NDArray[Any]) -> Choices:
        """From experts' numbers ``[tokens, layers, k]`` for all the model's layers, as vLLM reports them."""
        layers = [int(re.findall(r"layers\.(\d+)\.", name)[-1]) for name in self.names]
        return np.sort(chosen[:, layers]).astype(np.int16) + 1


class _Watch(TorchFunctionMode):
    """Gives each ``topk`` to ``see``: its input and its indices. That may return other indices."""

    def __init__(self, see: Callable[[Tensor, Tensor], Tensor | None]) -> None:
        super().__init__()
        self.see = see
        self._masked: tuple[Tensor, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **kwargs or {})
        if func is Tensor.masked_fill:
            self._masked = out, args[0]
        elif (func is torch.topk or func is Tensor.topk) and (chosen := self.see(args[0], out.indices)) is not None:
            # DeepSeek V2 zeroes the gates outside its best groups of experts, where a replayed one may lie.
            scores = self._masked[1] if self._masked and self._masked[0] is args[0] else args[0]
            return torch.return_types.topk((scores.gather(-1, chosen), chosen))
        return out


def _watch(body: nn.Module, names: Sequence[str], see: Callable[[int, Tensor, Tensor], Tensor | None]) -> None:
    """Changes ``body``, a twin. ``see`` gets the router's place among ``names`` first."""

    def watched(forward: Callable[..., Any], number: int, *args: Any, **options: Any) -> Any:
        with _Watch(functools.partial(see, number)):
            return forward(*args, **options)

    for number, name in enumerate(names):
        router = body.get_submodule(name)
        router.forward = functools.partial(watched, router.forward, number)


@torch.no_grad()
def find_routers(body: Any, model: Any) -> Routers | None:
    """By trying. ``None`` unless the routers that use ``topk`` are alike, and each sees every token once."""
    if not any(is_router(module) for module in body.modules()):
        return None
    view = Weights(model, torch.float32).view(body, checkpointing=False, _attn_implementation_internal="eager")
    names = [name for name, module in view.named_modules() if is_router(module)]
    shapes: dict[int, tuple[int, ...]] = {}
    calls: list[nn.Module] = []
    _watch(view, names, lambda i, scores, chosen: shapes.update({i: (*chosen.flatten(0, -2).shape, scores.shape[-1])}))
    for name in names:
        view.get_submodule(name).register_forward_hook(lambda module, *_: calls.append(module))
    view(input_ids=torch.tensor([[3, 4, 5]], device=body.device), use_cache=False)
    if len(set(shapes.values())) != 1 or len(set(calls)) < len(calls):
        return None
    tokens, k, experts = next(iter(shapes.values()))
    return Routers(tuple(names[i] for i in shapes), k, experts) if tokens == 3 and experts < 2**14 else None


def is_router(module: nn.Module) -> bool:
    return type(module).__name__.endswith(("Router", "Gate", "Gating"))


def replay_on_tree(body: nn.Module, routers: Routers | None, rows: Sequence[ModelInput], tree: PrefixTree) -> None:
    """For a twin and a tree of the rows' keys, or of prefixes of them. It turns the tree's tokens into ids."""
    tree.tokens = token_ids(tree.tokens)
    if routers is not None and rows[0].experts is not None:
        _replay(body, routers, np.concatenate([rows[r.row].experts[r.known : r.length] for r in tree.runs]))  # type: ignore[index]


def replay_padded(body: nn.Module, routers: Routers | None, rows: Sequence[ModelInput]) -> None:
    """For a twin that is given the rows padded on the right."""
    if routers is not None and (own := [row.experts for row in rows if row.experts is not None]):
        width = max(map(len, own))
        _replay(body, routers, np.concatenate([np.pad(x, ((0, width - len(x)), (0, 0), (0, 0))) for x in own]))


def _replay(body: Any, routers: Routers, choices: Choices) -> None:
    if choices.shape[1:] != (len(routers.names), routers.k) or choices.max() > routers.experts:
        raise InputError(
            f'("tokens", "experts") was recorded with another model: this one has {len(routers.names)} routers that '
            f"pick {routers.k} of {routers.experts} experts. Drop that key to train on these rows."
        )
    given = torch.from_numpy(choices).to(body.device)

    def choose(number: int, scores: Tensor, own: Tensor) -> Tensor | None:
        if (scores.shape[-1], own.shape[-1]) != (routers.experts, routers.k):  # It picks among groups of experts.
            return None
        recorded = given[:, number].reshape(own.shape).long()
        return torch.where(recorded > 0, recorded - 1, own)

    _watch(body, routers.names, choose)


class Recorder:
    """Notes what the routers of ``body``, an engine's twin, choose."""

    def __init__(self, body: nn.Module, routers: Routers, dtype: torch.dtype) -> None:
        self.routers, self._dtype = routers, dtype
        self._chosen: list[Tensor] = []
        _watch(body, routers.names, self._note)

    def _note(self, number: int, _: Tensor, chosen: Tensor) -> None:
        self._chosen[number:] = [chosen.flatten(0, -2)]

    def widened(self, shape: CacheShape) -> CacheShape:
        """``shape``, with room for ``IN_CACHE``."""
        return shape.beginning_with(IN_CACHE, len(self.routers.names) * self.routers.k)

    def take(self) -> Tensor:
        """``[tokens, routers * k]``: the last pass's choices, for the cache. A router that did not run chose none."""
        ran, self._chosen = self._chosen, []
        if not ran:
            return torch.zeros((), dtype=self._dtype)
        # Sorted, so that equal choices are equal whichever expert had the highest score.
        chosen = F.pad(torch.stack(ran, 1).sort(2).values + 1, (0, 0, 0, len(self.routers.names) - len(ran)))
        return chosen.flatten(1).to(_BITS[self._dtype.itemsize]).view(self._dtype)

    def read(self, kept: Tensor) -> Choices:
        """A copy of what ``take`` gave."""
        bits = kept.view(_BITS[self._dtype.itemsize]).to("cpu", torch.int16, copy=True)
        return bits.unflatten(-1, (len(self.routers.names), self.routers.k)).numpy()
