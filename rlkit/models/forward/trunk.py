"""A prefix that several micro-batches share, computed once in each direction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlkit.models.forward import kernels
from rlkit.models.forward.attention import Attention, Layer
from rlkit.models.forward.cache_shape import Name
from rlkit.models.forward.recurrence import Recurrence, State
from rlkit.models.forward.tree import Ids, PrefixTree, common_prefix
from rlkit.models.forward.tree_attention import TreeAttention
from rlkit.models.forward.tree_recurrence import TreeRecurrence


class PartialGradient(RuntimeError):
    """``torch.autograd.grad`` was called on a pass whose prefix is in a trunk, which it cannot reach."""


class Trunk:
    """The micro-batches read detached copies of the prefix's keys, values, recurrent states and hidden states.

    Their gradients add up in those copies, in fp32. ``backward`` then takes the sums through the prefix's own graph.
    """

    def __init__(self, tokens: Ids) -> None:
        self.tokens, self._learns = tokens, torch.is_grad_enabled()
        self._kept: dict[Name, Tensor] = {}
        self._end: State = {}
        self._computed: list[Tensor] = []
        self._copies: dict[int, Tensor] = {}

    def leads_to(self, rows: Sequence[Ids]) -> bool:
        """Whether each row starts with the prefix, and goes on."""
        if self._learns != torch.is_grad_enabled():  # Among passes that learn, one that does not may use other weights.
            return False
        return all(common_prefix(self.tokens, row[:-1]) == len(self.tokens) for row in rows)

    def states(self, run: Callable[[PrefixTree, Callable[[TreeAttention], Attention], Recurrence], Any]) -> Tensor:
        """``[tokens, H]``. The first time, ``run`` computes a tree, its attention wrapped by the given function."""
        if not self._copies:

            def keep(name: Name, x: Tensor) -> None:
                if not self._copies:  # Activation checkpointing calls this again, later.
                    self._kept[name] = x

            def recording(attention: TreeAttention) -> Attention:
                def attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
                    keep(layer.names[0], k)
                    keep(layer.names[1], v)
                    return attention(q, k, v, layer)

                attention.paths.keep = keep
                return attend

            recurrence = TreeRecurrence(tree := PrefixTree([self.tokens]), keeps_ends=True)
            hidden = run(tree, recording, recurrence)[0][0]
            self._end = recurrence.take_ends()[0] or {}
            kept = {id(x): x for x in self._kept.values()}  # Layers may share keys.
            self._computed = [*kept.values(), *self._end.values(), hidden]
            self._copies = {id(x): x.detach().float().requires_grad_(x.requires_grad) for x in self._computed}
        return self._copy(self._computed[-1])

    def _copy(self, computed: Tensor) -> Tensor:
        return self._copies[id(computed)].to(computed.dtype)

    def before(self, attention: TreeAttention) -> Attention:
        """``attention``, with the prefix's keys and values before those that it is given."""

        def known(name: Name) -> Tensor:
            return self._copy(self._kept[name])

        def attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
            keys, values = map(known, layer.names)
            return attention(q, torch.cat([keys, k], 2), torch.cat([values, v], 2), layer)

        attention.paths.known = known
        return attend

    def recurrence(self, tree: PrefixTree) -> Recurrence:
        """For a tree whose known tokens are the prefix."""
        return TreeRecurrence(tree, [{name: self._copy(x) for name, x in self._end.items()}] * len(tree.runs))

    @staticmethod
    def guarded(hidden: Tensor) -> Tensor:
        """A micro-batch's hidden states, which now refuse ``torch.autograd.grad``."""

        def refuse(_: Tensor) -> None:
            if not kernels.fills_every_grad():
                raise PartialGradient(PartialGradient.__doc__)

        if hidden.requires_grad:
            hidden.register_hook(refuse)
        return hidden

    def backward(self) -> None:
        pairs = [(x, grad) for x in self._computed if (grad := self._copies[id(x)].grad) is not None]
        if pairs:
            torch.autograd.backward([x for x, _ in pairs], [grad.to(x.dtype) for x, grad in pairs])

    def release(self) -> None:
        """With activation checkpointing the graph points back here: a cycle that the garbage collector cannot see."""
        self._kept, self._end, self._computed, self._copies = {}, {}, [], {}
