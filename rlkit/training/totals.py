"""Adds up what an objective returns, over passes, ranks and updates."""

from __future__ import annotations

import math
from collections import defaultdict

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.distributed import ranks

Values = dict[str, list[Tensor]]
"""Vectors by name, to be joined and reduced."""


def total_loss(output: TensorDict) -> Tensor:
    """What to minimise."""
    return torch.stack(list(_terms(output).values())).sum()


class Totals:
    """The losses and metrics of the passes over one weighed batch. They stay on their device until ``values``."""

    def __init__(self) -> None:
        self._losses: Values = defaultdict(list)
        self._metrics: Values = defaultdict(list)

    def add(self, output: TensorDict) -> None:
        terms = _terms(output)
        for name, term in {"loss": total_loss(output), **(terms if len(terms) > 1 else {})}.items():
            self._losses[name].append(term.detach().reshape(1))
        for name, part in output.get("metrics", {}).items():
            self._metrics[name].append(part)

    def values(self, over_ranks: bool) -> Values:
        """On the CPU: each metric's values, and each loss's sum. ``over_ranks`` if they shared the passes."""
        metrics, losses = (_joined(own, over_ranks) for own in (self._metrics, self._losses))
        return metrics | {name: [torch.cat(parts).sum(0, keepdim=True)] for name, parts in losses.items()}


def reduced(values: Values) -> dict[str, float]:
    """The means or, for a name that ends in ``/min`` or ``/max``, that extreme."""
    return {name: _reduce(name, torch.cat(parts)) for name, parts in values.items()}


def _terms(output: TensorDict) -> dict[str, Tensor]:
    return {name: term for name, term in output.items() if name.startswith("loss_")}


def _joined(values: Values, over_ranks: bool) -> Values:
    own = {name: torch.cat(parts).cpu() for name, parts in values.items()}
    joined: Values = defaultdict(list)
    for share in ranks.gather(own) if over_ranks else [own]:
        for name, part in share.items():
            joined[name].append(part)
    return joined


def _reduce(name: str, values: Tensor) -> float:
    if not len(values):
        return math.nan
    return float(
        values.max() if name.endswith("/max") else values.min() if name.endswith("/min") else values.double().mean()
    )
