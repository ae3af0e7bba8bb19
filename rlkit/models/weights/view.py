"""The weights that a model computes with: rounded, expanded, and with its adapter added in.

The model itself holds float32 master weights, frozen or quantised ones, and peft's layers. The learner, every engine
and the export all read it through a ``Weights``, so they cannot disagree.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from rlkit.models.forward import operations
from rlkit.models.weights import adapter_layers
from rlkit.models.weights.adapter_layers import Change
from rlkit.models.weights.quantisation import dequantised, is_quantised
from rlkit.models.weights.rounding import round_to_bfloat16, round_to_float16, rounded_in_place
from rlkit.models.weights.twin import twin


class Weights:
    """Makes twins of ``model`` whose parameters have their values in ``dtype``.

    Trained weights are rounded with fixed noise. Frozen ones are rounded to the nearest value, as by loading.
    """

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self.model, self.dtype = model, dtype
        self._kept: dict[Tensor, Tensor] | None = None
        self._kept_names: dict[int, dict[str, str]] = {}

    def view(self, part: nn.Module | None = None, *, merge: bool = False, **settings: Any) -> Any:
        """A twin of the model or of a ``part`` of it, whose ``_parameters`` are ``Parameters``.

        LoRA on a linear layer below the head stays a product of its own unless ``merge``. All else that an adapter does
        is added into the stock modules' weights. ``settings`` are as for ``twin``.
        """
        names = self._kept_names or self._names_by_store(self.names())
        head = getattr(self.model.get_output_embeddings(), "_parameters", None)

        def adapt(module: Any) -> None:
            store = module._parameters = Parameters(module, self, names.get(id(module._parameters), {}))
            if store.is_quantised:  # Its own forward may repack the weight in place.
                module.__class__ = nn.Linear
                module.forward = lambda x: operations.frozen_linear(x, store.expanded, store["bias"])
            module._modules.update({name: unwrap(child) for name, child in module._modules.items()})

        def unwrap(module: Any) -> Any:
            unwrapped = module is not None and adapter_layers.unwrapped(
                module, merge or module._parameters.live is head
            )
            return _changed(*unwrapped) if unwrapped else module

        return unwrap(twin(self.model if part is None else part, adapt, **settings))

    def trainable_view(self, part: nn.Module, adapt: Callable[[Any], None] | None = None, **settings: Any) -> Any:
        """A ``view`` for use under autocast. Embeddings and vectors give float32, so the residual stream is float32."""
        model = self.view(part, **settings)
        for module in model.modules():
            if adapt is not None:
                adapt(module)
            store = module._parameters
            store.widens = True
            if isinstance(module, nn.Embedding) and self.dtype != torch.float32:
                vars(module)["forward"] = functools.partial(_look_up, module.forward, store)
            elif store.changes:  # A mixture of experts may read its weights once for each expert.
                module.forward = functools.partial(_with_changes_once, module.forward, store)
        return model

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Round each weight only once, for passes between which none changes. Sharded weights need this."""
        if self._kept is not None:
            yield
            return
        names = self.names()
        self._kept, self._kept_names = {}, self._names_by_store(names)
        try:
            with contextlib.ExitStack() as stack:
                for weight, name in names.items():
                    if isinstance(weight, DTensor) and self._rounds(weight, name):  # FSDP's own cast is then exact.
                        rows = -(-len(weight) // weight.device_mesh.size()) * weight.device_mesh.get_local_rank()
                        start = rows * weight.stride(0)
                        stack.enter_context(rounded_in_place(weight.to_local(), name, start, self.dtype))
                yield
        finally:
            self._kept, self._kept_names = None, {}

    def value(self, weight: Tensor, name: str, *, changed: bool = False) -> Tensor:
        """``weight`` in its format, without a gradient. If ``changed``, it is the sum of a weight and an adapter."""
        dtype = self._format(name)
        if weight.dtype == dtype or not weight.is_floating_point():
            return weight.detach()
        keep = self._kept if isinstance(weight, nn.Parameter) and self._kept is not None else {}
        if weight not in keep:
            rounded = round_to_bfloat16 if dtype == torch.bfloat16 else round_to_float16
            keep[weight] = rounded(weight, name) if self._rounds(weight, name, changed) else weight.detach().to(dtype)
        return keep[weight]

    def names(self) -> dict[Tensor, str]:
        """What each weight's rounding is keyed by."""
        return {weight: name.replace("_orig_mod.", "") for name, weight in self.model.named_parameters()}

    def _rounds(self, weight: Tensor, name: str, changed: bool = False) -> bool:
        narrows = weight.dtype == torch.float32 and self._format(name) != torch.float32
        return narrows and (changed or weight.requires_grad)

    def _format(self, name: str) -> torch.dtype:
        """``transformers`` loads a few weights of some architectures in float32, whatever the dtype."""
        wide = getattr(self.model, "_keep_in_fp32_modules_strict", None) or ()
        return torch.float32 if any(part in name for part in wide) else self.dtype

    def _names_by_store(self, names: dict[Tensor, str]) -> dict[int, dict[str, str]]:
        """By each module's store, and not by its weights: FSDP swaps those around the forward pass."""
        stores = (module._parameters for module in self.model.modules())
        return {id(store): {key: names[w] for key, w in store.items() if w is not None} for store in stores}


class Parameters(dict[str, Any]):
    """A view's ``_parameters``. Iterating gives the model's own; indexing gives the value, with a gradient to them.

    Values are made as they are read, so that each weight's bfloat16 gradient is added and freed as it comes.

    Attributes:
        live: The model's own store.
        changes: What an adapter does to each weight.
        widens: Whether vectors are given in float32.
    """

    def __init__(self, module: nn.Module, weights: Weights, names: dict[str, str]) -> None:
        super().__init__(module._parameters)
        self.live: dict[str, Any]
        self.live, self._weights, self._names = module._parameters, weights, names
        self.is_quantised, self._state = is_quantised(self.get("weight")), vars(module).get("state")
        self.changes: dict[str, list[Change]] = {}
        self.held: dict[str, Tensor] = {}
        self.widens = False

    def __getitem__(self, key: str) -> Any:
        if key in self.held:
            return self.held[key]
        if (weight := self.live[key]) is None or isinstance(weight, DTensor):
            return weight
        master, value = self.pair(key)
        if self.widens and value.ndim < 2 and value.is_floating_point():
            value = value.float()
        return master if value.dtype == master.dtype == self._weights.dtype else operations.stand_in(master, value)

    def pair(self, key: str) -> tuple[Tensor, Tensor]:
        """The weight that takes the gradient, and its value. Ranks call this together for a sharded weight."""
        master: Any = self.live[key]
        if isinstance(master, DTensor):
            master = master.full_tensor().detach().requires_grad_(master.requires_grad)
        if is_quantised(master):
            master = dequantised(master, self._state).to(self._weights.dtype)
        if key in self.changes:
            master = master if master.requires_grad else self._weights.value(master.detach(), self._names[key])
            with torch.autocast(master.device.type, enabled=False):
                for change in self.changes[key]:
                    master = change(master.float())
        return master, self._weights.value(master, self._names[key], changed=key in self.changes)

    def expanded(self) -> Tensor:
        return self["weight"]

    def source(self, key: str) -> Hashable:
        """Equal for weights that are tied, and that no adapter has made to differ."""
        return (id(self), key) if key in self.changes else self._names[key]

    def is_frozen(self, key: str) -> bool:
        return not (key in self.changes or self.live[key].requires_grad)

    @contextlib.contextmanager
    def holding(self, **values: Tensor) -> Iterator[None]:
        outer, self.held = self.held, self.held | values
        try:
            yield
        finally:
            self.held = outer


def places(view: nn.Module) -> dict[str, list[tuple[Any, str]]]:
    """Each distinct weight of a view, by its first name, with the modules and keys that hold it."""
    names: dict[Hashable, str] = {}
    found: dict[str, list[tuple[Any, str]]] = {}
    for prefix, module in view.named_modules():
        store: Any = module._parameters
        for key in (key for key, weight in store.items() if weight is not None):
            name = names.setdefault(store.source(key), f"{prefix}.{key}".lstrip("."))
            found.setdefault(name, []).append((module, key))
    return found


def named_values(view: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The values of ``places``, one at a time."""
    for name, ((module, key), *_) in places(view).items():
        with torch.no_grad():
            value = module._parameters.pair(key)[1]
        yield name, value


def _changed(module: nn.Module, changes: list[tuple[str, Change]]) -> nn.Module:
    """A copy of a view's module with an adapter added in. The adapter's own layers still see the original."""
    if not changes:
        return module
    new, old = twin(module), module._parameters
    store = new._parameters = Parameters.__new__(Parameters)
    store.update(old.items())
    vars(store).update(vars(old), changes={key: list(own) for key, own in vars(old)["changes"].items()})
    for key, change in changes:
        store.changes.setdefault(key, []).append(change)
    if store.is_quantised:
        del new.forward
    return new


def _look_up(forward: Callable[..., Tensor], store: Parameters, *args: Any, **options: Any) -> Tensor:
    """An embedding's rounded rows, with a gradient that adds up in float32 however often a token occurs."""
    master, value = store.pair("weight")
    with store.holding(weight=value), torch.no_grad():
        rows = forward(*args, **options).float()
    if not (master.requires_grad and torch.is_grad_enabled()):
        return rows
    with store.holding(weight=master):
        return operations.stand_in(forward(*args, **options), rows)


def _with_changes_once(forward: Callable[..., Any], store: Parameters, *args: Any, **options: Any) -> Any:
    with store.holding(**{key: store[key] for key in store.changes}):
        return forward(*args, **options)
