"""A model spread over ranks with FSDP2.

The matrices of its layers are sharded by rows. The rest stays whole on every rank: the embeddings and the head,
which are read outside the body's forward pass, and norms, biases and LoRA adapters, which are small. So do
quantised matrices, which FSDP cannot split, and a vision tower, which only the ranks with pictures run.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from rlkit.distributed import ranks
from rlkit.errors import InputError


@dataclass(frozen=True)
class Shards:
    """A sharded tensor from a checkpoint: the rows that each rank held."""

    parts: list[Tensor]

    @property
    def shape(self) -> torch.Size:
        return torch.Size([sum(map(len, self.parts)), *self.parts[0].shape[1:]])


def shard(model: Any, device: torch.device | None = None) -> None:
    """Shard a model that has a ``backbone``, before an optimiser takes its weights. All ranks then make each pass.

    With ``device``, it moves there a layer at a time, so that it need never fit there whole.
    """
    backbone, body = model.backbone, model.backbone.body
    if is_sharded(backbone):
        return
    device = device or body.device
    text = body if body.config.get_text_config() is body.config else body.get_decoder()
    layers = [module for module in text.modules() if type(module).__name__ in (body._no_split_modules or ())]
    if not layers:
        raise InputError(f"{type(body).__name__} does not name its layers, so it cannot be sharded. Use one rank.")
    matrices = {w for layer in layers for name, w in layer.named_parameters() if w.ndim > 1 and "lora_" not in name}
    matrices = {weight for weight in matrices if type(weight) is nn.Parameter}  # A quantised one is a subclass.
    options: dict[str, Any] = {
        "mesh": DeviceMesh.from_group(dist.group.WORLD, device.type),  # type: ignore[arg-type]
        "ignored_params": set(body.parameters()) - matrices,
        "reshard_after_forward": True,
        # Weights.kept has rounded the shards before this casts them.
        "mp_policy": MixedPrecisionPolicy(backbone.dtype, torch.float32, cast_forward_inputs=False),
    }
    for weight in set(model.parameters()) - matrices:
        weight.data = weight.data.to(device)
    del matrices  # They would outlive their sharding. fully_shard moves them, and the buffers.
    for module in (*reversed(layers), body):
        fully_shard(module, **options)
        module.set_gradient_divide_factor(1.0)  # Ranks add; the objective's weights have done the averaging.
        module.set_force_sum_reduction_for_comms(True)


def is_sharded(backbone: Any) -> bool:
    return isinstance(backbone.body, FSDPModule)


def add_over_ranks(tensors: Iterable[Tensor]) -> None:
    """In place. Shards are left out: FSDP has added those."""
    for work in [dist.all_reduce(x, async_op=True) for x in tensors if not isinstance(x, DTensor)]:
        work.wait()


def copy_from_first(weights: Iterable[Tensor]) -> None:
    """In place. New whole weights, such as an adapter's, may have been drawn differently on each rank."""
    for weight in weights:
        if not isinstance(weight, DTensor):
            dist.broadcast(weight.detach(), 0)


def total_norm(tensors: Sequence[Tensor]) -> Tensor:
    """The norm of whole and sharded tensors together, the same on every rank."""
    norm = torch.nn.utils.get_total_norm([x for x in tensors if not isinstance(x, DTensor)])
    if shards := [x.to_local() for x in tensors if isinstance(x, DTensor)]:
        squares = torch.nn.utils.get_total_norm(shards).square()
        add_over_ranks([squares])
        norm = (norm.square() + squares).sqrt()
    return norm


def apart(weights: Sequence[Tensor]) -> list[list[Tensor]]:
    """The whole tensors and the sharded ones, if there are any: torch's operations on lists refuse a mix."""
    return [kind for sharded in (False, True) if (kind := [w for w in weights if isinstance(w, DTensor) == sharded])]


def whole(tensor: Tensor) -> Tensor:
    """For a sharded tensor, all ranks must call this together."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_bytes(tensor: Tensor) -> int:
    """What this rank holds of it; at most, so that all ranks get the same number."""
    return -(-tensor.nbytes // ranks.count()) if isinstance(tensor, DTensor) else tensor.nbytes


def placed_like(saved: Tensor | Shards, weight: Tensor) -> Tensor:
    """``saved``, sharded as ``weight`` is if it has that shape, whatever the number of ranks that saved it."""
    tensor = torch.cat(saved.parts) if isinstance(saved, Shards) else saved
    if isinstance(tensor, DTensor) or not isinstance(weight, DTensor) or tensor.shape != weight.shape:
        return tensor
    size = -(-len(tensor) // ranks.count())
    own = tensor[ranks.index() * size :][:size].to(weight.device, copy=True)
    return DTensor.from_local(own, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())


@contextlib.contextmanager
def swapped(model: nn.Module, weights: dict[str, Tensor]) -> Iterator[None]:
    """For the while, a sharded model holds ``weights``, and they hold its own. They end up sharded as its own are."""

    @torch.no_grad()
    def swap() -> None:
        for name, other in weights.items():
            own = model.get_parameter(name)
            weights[name] = own.detach().clone()
            own.copy_(placed_like(other, own))

    swap()
    try:
        yield
    finally:
        swap()


@contextlib.contextmanager
def gathered(model: nn.Module, frozen: bool = True) -> Iterator[None]:
    """For the while, the first rank has whole weights, in host memory. ``frozen`` gathers the frozen ones too."""
    places: list[tuple[Any, str, Any]] = [
        (module._parameters, name, weight)
        for module in model.modules()
        for name, weight in module._parameters.items()
        if isinstance(weight, DTensor) and (frozen or weight.requires_grad)
    ]
    try:
        for store, name, weight in places:
            full = whole(weight.detach())
            if ranks.first():
                store[name] = nn.Parameter(full.cpu(), weight.requires_grad)
        yield
    finally:
        for store, name, weight in places:
            store[name] = weight
