"""The learning rate over a run."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from rlkit.errors import InputError


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, then a constant rate or a decay to ``min_lr_rate`` of the rate at ``max_steps``.

    Steps are calls of ``Learner.step``. As in ``transformers``, ``warmup_steps`` below 1 is a share of
    ``max_steps``, rounded up.
    """

    kind: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: float = 0
    max_steps: int | None = None
    min_lr_rate: float = 0.0

    def __post_init__(self) -> None:
        if self.kind not in ("constant", "linear", "cosine"):
            raise InputError(f"A schedule is constant, linear or cosine, not {self.kind!r}.")
        if self.kind != "constant" and self.max_steps is None:
            raise InputError(f"A {self.kind} schedule needs max_steps.")
        if not 0 <= self.min_lr_rate <= 1:
            raise InputError(f"min_lr_rate must be from 0 to 1, not {self.min_lr_rate}.")
        if not 0 <= self.warmup_steps < math.inf:
            raise InputError(f"warmup_steps must be 0 or more, not {self.warmup_steps}.")
        if 0 < self.warmup_steps < 1 and self.max_steps is None:
            raise InputError(f"warmup_steps={self.warmup_steps} is a share of the run, so it needs max_steps.")

    def __call__(self, step: int) -> float:
        """The factor on the learning rate, after ``step`` steps."""
        warmup = int(self.warmup_steps) or math.ceil(self.warmup_steps * (self.max_steps or 0))
        if step < warmup:
            return (step + 1) / warmup
        if self.kind == "constant" or self.max_steps is None:
            return 1.0
        done = min(1.0, (step - warmup) / max(1, self.max_steps - warmup))
        left = 1 - done if self.kind == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.min_lr_rate + (1 - self.min_lr_rate) * left
