"""What a model keeps of each token for the tokens after it, and how that is laid out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Name = tuple[int, str]
"""A layer's number, and which of its tensors: "keys", "values", or another that the layer names."""


class ConvolutionShape(NamedTuple):
    width: int
    channels: int

    @property
    def state(self) -> tuple[int, ...]:
        return self.width - 1, self.channels


class ScanShape(NamedTuple):
    """The heads of a group have the same keys. A head has one decay, or one for each number of a key."""

    groups: int
    key_size: int
    heads: int
    value_size: int
    decays: int

    @property
    def state(self) -> tuple[int, ...]:
        return self.heads, self.key_size, self.value_size


class CacheShape:
    """A layer may keep tensors of any shapes, read those of an earlier layer, or keep none.

    A stretch of tokens is stored as *content*, ``[tokens, numbers]``, so that it can be cut and joined without
    regard to the layers. Tensors of one shape stand together in it, as a *group*.

    Args:
        example: Each tensor, ``[1, heads, tokens, size]``, in the order in which the model makes them. Where two
            names have the same object, the later reads the earlier.
        states: The convolutions and scans. They keep a state for a whole sequence, and nothing for each token.

    Attributes:
        groups: The count of tensors, their heads and their size, for each group.
        written: The names that have a tensor of their own, in order.
        numbers: How many a token has.
    """

    def __init__(
        self, example: Mapping[Name, Tensor], states: Mapping[Name, ConvolutionShape | ScanShape] | None = None
    ) -> None:
        self._example, self.states = example, states or {}
        owners: dict[int, Name] = {}
        self._owners = {name: owners.setdefault(id(x), name) for name, x in example.items()}
        self.written = dict.fromkeys(owners.values())
        members: dict[tuple[int, int], list[Name]] = {}
        for name in self.written:
            members.setdefault((example[name].shape[1], example[name].shape[3]), []).append(name)
        self._order = [name for names in members.values() for name in names]
        self.groups = [(len(names), *shape) for shape, names in members.items()]
        self._sizes = [count * heads * size for count, heads, size in self.groups]
        self.numbers = sum(self._sizes)

    def beginning_with(self, name: Name, size: int) -> CacheShape:
        """With one more tensor, of so many numbers for each token."""
        return CacheShape({name: torch.empty(1, 1, 1, size), **self._example}, self.states)

    def grouped(self, content: Tensor) -> list[Tensor]:
        """Views of ``content``: ``[tensors, heads, tokens, size]`` for each group."""
        parts = zip(content.split_with_sizes(self._sizes, 1), self.groups, strict=True)
        return [part.unflatten(1, group).permute(1, 2, 0, 3) for part, group in parts]

    def named(self, groups: Sequence[Tensor]) -> dict[Name, Tensor]:
        """Each name's part of ``groups``, whose first dimension counts tensors."""
        own = dict(zip(self._order, (x for group in groups for x in group), strict=True))
        return {name: own[owner] for name, owner in self._owners.items()}
