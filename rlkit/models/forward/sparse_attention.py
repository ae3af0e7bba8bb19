"""Attention that picks or compresses its keys, and attention that reads positions from its cache.

Such modules differ in their indexers and compressors, but agree in how they use the cache of ``transformers``. So they
run their own code, a path at a time, on a cache that reads and writes what the fast path keeps of each token.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rlkit.models.forward.attention import MASKED
from rlkit.models.forward.paths import Path, Paths

SPARSE_KINDS = {"indexed_attention", "compressed_sparse_attention", "heavily_compressed_attention"}


def with_paths(module: Any) -> Callable[..., Any] | None:
    """The ``forward`` of an attention module that needs ``rlkit_paths``; ``None`` for any other module."""
    own = vars(module)
    if not type(module).__name__.endswith("Attention") or own.get("layer_idx") is None or "config" not in own:
        return None
    kinds = getattr(module.config, "layer_types", None)
    if kinds and kinds[module.layer_idx] in SPARSE_KINDS:
        return _ByPath(module)
    return _with_positions(module.forward) if own.get("attn_temperature_tuning") else None


def _cache_argument(forward: Any) -> str:
    return "cache" if "cache" in inspect.signature(forward).parameters else "past_key_values"


def _with_positions(forward: Any) -> Callable[..., Any]:
    cache = _cache_argument(forward)
    return lambda *args, **options: forward(*args, **options | {cache: _Offsets(options["rlkit_paths"].positions)})


class _Offsets(NamedTuple):
    """For a module that takes a token's position to be its place in the pass plus the cache's length."""

    positions: Tensor

    def get_seq_length(self, _: int) -> Tensor:
        return self.positions - torch.arange(len(self.positions), device=self.positions.device)

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return k, v


class _Tail(NamedTuple):
    """A compressor makes one key of each ``group`` tokens, for which it reads the last ``length``."""

    group: int
    length: int
    dtype: torch.dtype


class _ByPath:
    def __init__(self, module: Any) -> None:
        self._forward, self._config = module.forward, module.config
        self._names = list(inspect.signature(self._forward).parameters)
        self._cache = _cache_argument(self._forward)
        self._tails: dict[str, _Tail] | None = None

    def __call__(self, *args: Any, rlkit_paths: Paths, **options: Any) -> tuple[Tensor | None, ...]:
        options |= dict(zip(self._names, args, strict=False), rlkit_attention=None)
        masks, count = options.pop("attention_mask"), len(rlkit_paths.positions)
        window = self._config.sliding_window if isinstance(masks, dict) and "sliding_attention" in masks else None

        def work(path: Path) -> list[Tensor | None]:
            own = tree_map_only(Tensor, lambda x: x[0][path.tokens] if x.shape[:2] == (1, count) else x, options)
            cache = _PathCache(path, window, tails)
            out, _, *rest = self._forward(**own | {self._cache: cache, "attention_mask": cache.masks(masks)})
            return [out, *rest]

        tails = {} if self._tails is None else self._tails
        if self._tails is None:  # A module asks for its tails before it says how long they are. One token shows that.
            zero = rlkit_paths.positions.new_zeros(1, 1)
            with torch.no_grad():
                work(Path(zero, zero, 0, lambda *_: zero, lambda *_: None))
            self._tails = tails
        out, *rest = rlkit_paths.map(work)
        return out, None, *rest


class _PathCache:
    """A cache of ``transformers`` for one call of one layer. The sequences are padded on the left."""

    def __init__(self, path: Path, window: int | None, tails: dict[str, _Tail]) -> None:
        self._path, self._window, self._tails = path, window, tails
        self._count = path.tokens.shape[1]
        self._keys = min(path.width, window - 1) if window else path.width
        self._counts = self._positions(-path.width, self._count + 1).clamp(min=0)

    def _positions(self, start: int, stop: int) -> Tensor:
        """``[B, stop - start]``, counted from the first new token."""
        return self._path.starts + torch.arange(start, stop, device=self._path.starts.device)

    def masks(self, like: Any) -> Any:
        """The masks that the model would make: how many tokens each key ends, and a window's bias."""
        if not isinstance(like, dict):
            return self._counts
        queries, keys = self._positions(0, self._count)[:, :, None], self._positions(-self._keys, self._count)[:, None]
        hidden = (keys > queries) | (keys <= (queries - self._window).clamp(min=-1) if self._window else keys < 0)
        return {kind: hidden[:, None] * MASKED if mask is None else self._counts for kind, mask in like.items()}

    def update(self, k: Tensor, v: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        def extended(name: str, x: Tensor) -> Tensor:
            past = [self._path.read((layer, name), self._positions(-self._keys, 0)).to(x.dtype)] if self._keys else []
            self._path.keep((layer, name), x)
            return torch.cat([*past, x], 2)

        keys = extended("keys", k)
        return keys, keys if v is k else extended("values", v)

    def get_compression_tail(self, layer: int, name: str = "indexer") -> Tensor | None:
        """The compressor's inputs for the group that is not yet full, with zeros for those to come."""
        if not self._path.width:
            return None
        (group, length, dtype), starts = self._tails[name], self._path.starts
        positions = self._positions(group - length, group) - starts % group
        inputs = self._path.read((layer, f"{name} inputs"), positions)[:, 0].to(dtype)
        return inputs.masked_fill(((positions < 0) | (positions >= starts))[:, :, None], 0)

    def update_compressed_states(
        self,
        states: Tensor,
        layer: int,
        counts: Tensor,
        _: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Tensor:
        """``states`` ``[B, groups, size]`` start at the first group that was not full. Returns those of all groups.

        A group's state is kept with its last token.
        """
        if counts is not self._counts:
            raise NotImplementedError("its indexer counts tokens in its own way")
        path, new = self._path, self._positions(0, self._count)
        rows, full = torch.arange(len(new), device=new.device)[:, None], path.starts // group_size
        last = states.shape[1] - 1
        if path.width:
            numbers = torch.arange(-(-(path.width + self._count) // group_size), device=new.device).expand(len(new), -1)
            past = path.read((layer, name), (numbers + 1) * group_size - 1)[:, 0].to(states.dtype)
            every = torch.where((numbers < full)[:, :, None], past, states[rows, (numbers - full).clamp(0, last)])
        own_group = new // group_size - full
        if tail is not None and groups is not None:
            self._tails[name] = _Tail(group_size, tail.shape[1], tail.dtype)
            inputs = torch.cat([groups, tail[:, None]], 1)[:, :, -group_size:]
            path.keep((layer, f"{name} inputs"), inputs[rows, own_group, new % group_size][:, None])
        path.keep((layer, name), states[rows, own_group.clamp(max=last)][:, None])
        return every if path.width else states
