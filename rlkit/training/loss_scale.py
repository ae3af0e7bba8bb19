"""Loss scaling, which keeps float16's small gradients from becoming 0."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_GROWTH_INTERVAL = 200
"""Updates without an overflow before the scale doubles. An overflow costs one update's time, and no batch."""


class LossScale:
    """A ``GradScaler`` that is shown only the gradient's norm, which is the same on every rank and for any shards."""

    def __init__(self, enabled: bool) -> None:
        self._scaler = torch.amp.GradScaler("cpu", growth_interval=_GROWTH_INTERVAL, enabled=enabled)
        self._watched = torch.zeros(())
        self._optimizer = torch.optim.SGD([self._watched])

    @property
    def enabled(self) -> bool:
        return self._scaler.is_enabled()

    @property
    def factor(self) -> float:
        """A power of two; 1 unless ``enabled``."""
        return self._scaler.get_scale()

    def update(self, norm: Tensor) -> None:
        """Halve the factor if the gradient's ``norm`` is not finite, and now and then double it."""
        self._watched.grad = self._scaler.scale(norm.to("cpu", torch.float32, copy=True).reshape(()))
        self._scaler.unscale_(self._optimizer)
        self._scaler.update()

    def state_dict(self) -> dict[str, Any]:
        return self._scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """A run in another format has saved none."""
        if state:
            self._scaler.load_state_dict(state)
