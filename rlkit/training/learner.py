"""Turns batches into optimiser steps."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.data import require, sum_by, validate
from rlkit.errors import InputError, RunError
from rlkit.models.micro_batches import default_token_budget, micro_batches
from rlkit.objectives import Objective
from rlkit.training.schedule import Schedule

logger = logging.getLogger(__name__)

_MOST_BAD_UPDATES = 3
_Values = dict[str, list[Tensor]]


class Learner:
    """Minimises an objective. The gradient does not depend on how a batch is split into micro-batches.

    Args:
        objective: The loss, with its model.
        learning_rate: For AdamW.
        weight_decay: For AdamW.
        optimizer: Your own, in the place of AdamW and its two settings.
        schedule: The factor on the learning rate, given the number of steps taken.
        max_grad_norm: Clip the gradient to this norm; ``None`` does not clip.
        token_budget: The most distinct tokens in a micro-batch; chosen for the machine by default. It is halved
            when a GPU runs out of memory.
        epochs: Passes over each batch.
        mini_batches: Optimiser updates in each pass.
        seed: Decides the mini-batches.
    """

    def __init__(
        self,
        objective: Objective,
        learning_rate: float = 1e-6,
        *,
        weight_decay: float = 0.0,
        optimizer: torch.optim.Optimizer | None = None,
        schedule: Callable[[int], float] | None = None,
        max_grad_norm: float | None = 1.0,
        token_budget: int | None = None,
        epochs: int = 1,
        mini_batches: int = 1,
        seed: int = 0,
    ) -> None:
        limits = {"max_grad_norm": max_grad_norm, "token_budget": token_budget}
        for name, value in (limits | {"epochs": epochs, "mini_batches": mini_batches}).items():
            if value is not None and not value > 0:
                raise InputError(f"{name} must be above 0, not {value}.")
        self.objective, self.schedule, self.max_grad_norm = objective, schedule or Schedule(), max_grad_norm
        self.token_budget, self.epochs, self.mini_batches, self.seed = token_budget, epochs, mini_batches, seed
        self.optimizer = optimizer or torch.optim.AdamW(
            objective.parameter_groups(), lr=learning_rate, weight_decay=weight_decay, fused=True
        )
        self._rates = [group["lr"] for group in self.optimizer.param_groups]
        self.steps = 0
        self._bad_updates = 0

    def step(self, batch: TensorDict) -> dict[str, float]:
        """Make all the updates of one batch, and return their metrics. The batch is left as it is."""
        validate(batch)
        require(batch, self.objective.in_keys, type(self.objective).__name__)
        if self.schedule != Schedule():  # Otherwise the rate is left to any scheduler of the user's.
            for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
                group["lr"] = rate * self.schedule(self.steps)
        values: _Values = defaultdict(list)
        if len(batch):
            parts = self._mini_batches(batch)
            if len(parts) > 1:
                batch = self.objective.before_updates(batch.copy(), self.token_budget)
            for rows in parts:
                self._update(batch if rows is None else batch[rows], values)
        self.steps += 1
        skipped = values.pop("skipped_updates", [])
        metrics = {name: _reduce(name, torch.cat(parts)) for name, parts in values.items()}
        return metrics | {"learning_rate": self.optimizer.param_groups[0]["lr"], "skipped_updates": len(skipped)}

    def state_dict(self) -> dict[str, Any]:
        """The trainable weights, the optimiser and the place in the schedule."""
        optimizer = self.optimizer.state_dict()
        return {"weights": self._weights(), "optimizer": optimizer, "steps": self.steps, "budget": self.token_budget}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        weights = self._weights()
        if {name: w.shape for name, w in weights.items()} != {name: w.shape for name, w in state["weights"].items()}:
            raise InputError("The saved weights are those of another model.")
        for name, weight in weights.items():
            weight.copy_(state["weights"][name])
        for module in self.objective.modules():
            if hasattr(module, "mark_updated"):
                module.mark_updated()
        self.optimizer.load_state_dict(state["optimizer"])
        self.steps, self.token_budget = state["steps"], state["budget"]

    def _weights(self) -> dict[str, Tensor]:
        return {name: weight.detach() for name, weight in self.objective.named_parameters() if weight.requires_grad}

    def _mini_batches(self, batch: TensorDict) -> list[Tensor | None]:
        """Whole groups where there are enough of them, since their rows share a prompt. ``None`` is all rows."""
        if self.mini_batches == 1:
            return [None] * self.epochs
        key = "group" if len(batch["group"].unique()) >= self.mini_batches else self.objective.unit
        units, rng = batch[key].unique().cpu().numpy(), np.random.default_rng([self.seed, self.steps])
        shares = [
            share for _ in range(self.epochs) for share in np.array_split(rng.permutation(units), self.mini_batches)
        ]
        return [torch.isin(batch[key].cpu(), torch.from_numpy(share)).nonzero()[:, 0] for share in shares if len(share)]

    def _update(self, batch: TensorDict, values: _Values) -> None:
        new = self._gradient(self.objective.weigh(batch))
        finite = bool(new["loss"][0].isfinite())
        for name, weights in self._clipped_together().items():
            for weight in weights:
                if weight.grad is None:  # A skipped backward pass must give the update that it would have given.
                    weight.grad = torch.zeros_like(weight)
            norm = torch.nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
            finite &= math.isfinite(norm)
            new[f"{name}/grad_norm" if name else "grad_norm"] = [norm.reshape(1)]
            if self.max_grad_norm is not None and norm > self.max_grad_norm:
                torch.nn.utils.clip_grads_with_norm_(weights, self.max_grad_norm, norm)
        if finite:
            self.optimizer.step()
        else:
            new["skipped_updates"] = [torch.ones(1)]
        self.optimizer.zero_grad()
        for name, parts in new.items():
            values[name] += parts
        self._bad_updates = 0 if finite else self._bad_updates + 1
        if self._bad_updates >= _MOST_BAD_UPDATES:
            raise RunError(
                f"The loss or the gradient was not finite in {self._bad_updates} updates in a row; they were skipped. "
                "Check the rewards' scale, or lower the learning rate."
            )

    def _clipped_together(self) -> dict[str, list[Tensor]]:
        sets: dict[str, list[Tensor]] = defaultdict(list)
        for group in self.optimizer.param_groups:
            sets[group.get("name", "")] += [weight for weight in group["params"] if weight.requires_grad]
        return sets

    def _gradient(self, batch: TensorDict) -> _Values:
        while True:
            self.optimizer.zero_grad()
            try:
                return self._accumulate(batch)
            except torch.OutOfMemoryError as error:
                budget = self.token_budget or default_token_budget(self.objective.model.backbone, batch)
                if budget <= batch["length"].max():
                    raise RunError(
                        f"One row of {int(batch['length'].max())} tokens does not fit in memory. "
                        "Try --gradient_checkpointing true, LoRA, or shorter completions."
                    ) from error
            self.token_budget = budget // 2
            logger.warning("Out of memory. Doing the update again with a token budget of %d.", self.token_budget)

    def _accumulate(self, batch: TensorDict) -> _Values:
        objective = self.objective
        learns = sum_by(objective.needs_gradient(batch).long(), batch[objective.unit]) > 0
        values: _Values = defaultdict(list)
        losses: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))
        # Rows without a gradient are still scored, so that the metrics cover the whole batch.
        for backward, rows in ((True, learns), (False, ~learns)):
            if not rows.any():
                continue
            chosen = batch if rows.all() else batch[rows]
            for _, part in micro_batches(chosen, objective.model.backbone, self.token_budget, objective.unit):
                with torch.set_grad_enabled(backward):
                    output = objective(part)
                    terms = {name: term for name, term in output.items() if name.startswith("loss_")}
                    loss = torch.stack(list(terms.values())).sum()
                if backward:
                    loss.backward()
                for name, term in {"loss": loss, **(terms if len(terms) > 1 else {})}.items():
                    losses[name] = losses[name] + term.detach()
                for name, part_values in output.get("metrics", {}).items():
                    values[name].append(part_values)
        return values | {name: [total.reshape(1)] for name, total in losses.items()}


def _reduce(name: str, values: Tensor) -> float:
    if not len(values):
        return math.nan
    return float(
        values.max() if name.endswith("/max") else values.min() if name.endswith("/min") else values.double().mean()
    )
