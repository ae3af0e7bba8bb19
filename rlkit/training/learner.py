"""Turns batches into optimiser steps."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit import background
from rlkit.data import require, trim, validate
from rlkit.distributed import ranks, sharding
from rlkit.errors import InputError, RunError
from rlkit.models.forward.backbone import Backbone
from rlkit.models.forward.micro_batches import default_token_budget
from rlkit.models.forward.operations import gradient
from rlkit.models.forward.passes import for_each_pass
from rlkit.models.forward.trunk import PartialGradient
from rlkit.models.saved_names import present_names
from rlkit.objectives import Objective
from rlkit.training.adamw import Optim, make_adamw, reserve_moments
from rlkit.training.loss_scale import LossScale
from rlkit.training.schedule import Schedule
from rlkit.training.totals import Totals, Values, reduced, total_loss

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_BAD_UPDATES = 3
_LEAST_SCALE = 2**-8


class Learner:
    """The trainer: minimises an objective, with gradient accumulation. Micro-batching does not change the gradient.

    Under ``torchrun`` it shards the objective's models. Give every rank the same batch: each works on its share.
    In float16 it scales the loss, and does an update again with half the scale if its gradient overflows.

    Args:
        objective: The loss, with its model.
        learning_rate: For AdamW.
        weight_decay: For AdamW.
        betas: For AdamW.
        eps: For AdamW.
        optim: ``"adamw_8bit"`` keeps Adam's moments in 8 bits, with bitsandbytes. It cannot train sharded weights.
        optimizer: Your own, in the place of AdamW and its settings.
        schedule: The factor on the learning rate, given the number of steps taken.
        max_grad_norm: Clip the gradient to this norm; ``None`` does not clip.
        token_budget: The most distinct tokens in a micro-batch, its trunk included; chosen for the machine by
            default. It is halved when a GPU runs out of memory.
        epochs: Passes over each batch (PPO epochs).
        mini_batches: Optimiser updates in each pass.
        seed: Decides the mini-batches.
    """

    def __init__(
        self,
        objective: Objective,
        learning_rate: float = 1e-6,
        *,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        optim: Optim = "adamw_torch",
        optimizer: torch.optim.Optimizer | None = None,
        schedule: Callable[[int], float] | None = None,
        max_grad_norm: float | None = 1.0,
        token_budget: int | None = None,
        epochs: int = 1,
        mini_batches: int = 1,
        seed: int = 0,
    ) -> None:
        if not isinstance(objective, Objective):
            raise InputError(
                f"Learner takes an objective, not a {type(objective).__name__}. Try Learner(GRPOLoss(policy))."
            )
        if hasattr(objective.model, "config"):
            name = type(objective).__name__
            raise InputError(f"{name} was given a bare transformers model. Wrap it in Policy or ScalarModel.")
        self.objective = objective
        limits = {"max_grad_norm": max_grad_norm, "token_budget": token_budget}
        for name, value in (limits | {"epochs": epochs, "mini_batches": mini_batches}).items():
            if value is not None and not value > 0:
                raise InputError(f"{name} must be above 0, not {value}.")
        self.schedule, self.max_grad_norm = schedule or Schedule(), max_grad_norm
        self.token_budget, self.epochs, self.mini_batches, self.seed = token_budget, epochs, mini_batches, seed
        if not self._weights():
            raise InputError("The model has no weight to train. A quantised one needs an adapter: --lora_r 16.")
        if ranks.join():
            if optimizer is not None:
                raise InputError("Under torchrun the learner makes the optimiser: sharding replaces the weights.")
            for model in self._models():
                sharding.shard(model)
            sharding.copy_from_first(self._weights().values())
        self._optim = optim
        self._given_optimizer, self._given_budget = optimizer is not None, token_budget
        if optimizer is None:
            settings = {"lr": learning_rate, "weight_decay": weight_decay, "betas": betas, "eps": eps}
            optimizer = make_adamw(optim, objective.parameter_groups(), objective, **settings)
        self.optimizer = optimizer
        self._rates = [group["lr"] for group in self.optimizer.param_groups]
        self.loss_scale = LossScale(any(model.backbone.dtype == torch.float16 for model in self._models()))
        self.steps = 0
        self._bad_updates = 0

    def step(self, batch: TensorDict) -> dict[str, float]:
        """Make all the updates of one batch, and return their metrics. The batch is left as it is."""
        validate(batch)
        require(batch, self.objective.in_keys, type(self.objective).__name__)
        if ranks.joined() and len(set(ranks.gather((len(batch), int(batch["tokens", "id"].sum()))))) > 1:
            raise RunError("The ranks have different batches. Seed whatever chooses or filters rows alike on all.")
        if self.schedule != Schedule():  # Otherwise the rate is left to any scheduler of the user's.
            for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
                group["lr"] = rate * self.schedule(self.steps)
        values: Values = defaultdict(list)
        if len(batch):
            if not self._given_optimizer:
                reserve_moments(self.optimizer)
            # trim gives the objective a shallow copy to write to.
            parts = [self.objective.weigh(trim(part)) for part in self._mini_batches(batch)]
            if len(parts) * self.epochs > 1:
                parts = self._in_memory(lambda _: self._before_updates(parts), batch)
            rng = np.random.default_rng([self.seed, self.steps, 1])
            for epoch in range(self.epochs):
                for i in rng.permutation(len(parts)) if epoch else range(len(parts)):
                    self._update(parts[i], values)
        self.steps += 1
        skipped = values.pop("skipped_updates", [])
        metrics = reduced(values) | ({"loss_scale": self.loss_scale.factor} if self.loss_scale.enabled else {})
        return metrics | {"learning_rate": self.optimizer.param_groups[0]["lr"], "skipped_updates": len(skipped)}

    def state_dict(self) -> dict[str, Any]:
        """The trainable weights, the optimiser and the place in the schedule. The tensors are the live ones."""
        weights = self._weights()
        return {
            "weights": {name: weight.detach() for name, weight in weights.items()},
            # By name: the optimiser's own numbers depend on whether the model is sharded.
            "optimizer": {name: self.optimizer.state.get(weight, {}) for name, weight in weights.items()},
            "settings": self.optimizer.state_dict()["param_groups"] if self._given_optimizer else None,
            "optim": self._optim,
            "steps": self.steps,
            "bad_updates": self._bad_updates,
            "loss_scale": self.loss_scale.state_dict(),
            "lowered_budget": self.token_budget if self.token_budget != self._given_budget else None,
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The settings of your own optimiser are restored too. Those given to this learner stay as given."""
        if (saved := state.get("optim", "adamw_torch")) != self._optim:
            raise InputError(
                f"The checkpoint has the moments of --optim {saved}, not of {self._optim}. Go on with that."
            )
        weights = self._weights()
        moments = {}
        for name, old in present_names(state["weights"], weights, "learner").items():
            (weight := weights[name]).copy_(sharding.placed_like(state["weights"][old], weights[name]))
            moments[weight] = {key: sharding.placed_like(x, weight) for key, x in state["optimizer"][old].items()}
        for module in self.objective.modules():
            if hasattr(module, "mark_updated"):
                module.mark_updated()
        numbered = enumerate(weight for group in self.optimizer.param_groups for weight in group["params"])
        groups = (self._given_optimizer and state["settings"]) or self.optimizer.state_dict()["param_groups"]
        self.optimizer.load_state_dict(
            {"state": {i: moments[weight] for i, weight in numbered if moments.get(weight)}, "param_groups": groups}
        )
        self.steps, self._bad_updates = state["steps"], state["bad_updates"]
        self.loss_scale.load_state_dict(state.get("loss_scale"))
        self.token_budget = min(filter(None, (self._given_budget, state["lowered_budget"])), default=None)

    def _models(self) -> list[Any]:
        return [
            module for module in self.objective.modules() if isinstance(getattr(module, "backbone", None), Backbone)
        ]

    def _weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.objective.named_parameters() if weight.requires_grad}

    def _mini_batches(self, batch: TensorDict) -> list[TensorDict]:
        """Whole groups where there are enough of them, since their rows share a prompt. Every epoch has the same."""
        if self.mini_batches == 1:
            return [batch]
        key = "group" if len(batch["group"].unique()) >= self.mini_batches else self.objective.unit
        units, rng = batch[key].unique().cpu().numpy(), np.random.default_rng([self.seed, self.steps])
        shares = np.array_split(rng.permutation(units), self.mini_batches)
        return [batch[torch.isin(batch[key].cpu(), torch.from_numpy(share))] for share in shares if len(share)]

    def _before_updates(self, parts: list[TensorDict]) -> list[TensorDict]:
        with self.objective.model.backbone.weights.kept():
            return [self.objective.before_updates(part, self.token_budget) for part in parts]

    def _update(self, batch: TensorDict, values: Values) -> None:
        new, norms = self._gradient(batch)
        finite = bool(new["loss"][0].isfinite())
        for name, weights in self._clipped_together().items():
            norm = norms[name]
            finite &= math.isfinite(norm)
            new[f"{name}/grad_norm" if name else "grad_norm"] = [norm.reshape(1).cpu()]
            if self.max_grad_norm is not None and norm > self.max_grad_norm:
                for alike in sharding.apart(weights):
                    torch.nn.utils.clip_grads_with_norm_(alike, self.max_grad_norm, norm)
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

    def _gradient(self, batch: TensorDict) -> tuple[Values, dict[str, Tensor]]:
        """Fill the weights' ``grad``. Returns the metrics, and the norm of each set of ``_clipped_together``."""
        scale, before = self.loss_scale, self.loss_scale.state_dict()
        while True:
            values, factor = self._in_memory(self._accumulate, batch), scale.factor
            norms = {name: _finish_gradients(weights, factor) for name, weights in self._clipped_together().items()}
            if not scale.enabled:
                return values, norms
            total = torch.stack([norm.cpu() for norm in norms.values()]).sum()
            if not total.isfinite() and (factor <= _LEAST_SCALE or not values["loss"][0].isfinite()):
                scale.load_state_dict(before)  # The scale was not the cause.
                return values, norms
            scale.update(total)
            if total.isfinite():
                return values, norms

    def _clipped_together(self) -> dict[str, list[Tensor]]:
        sets: dict[str, list[Tensor]] = defaultdict(list)
        for group in self.optimizer.param_groups:
            sets[group.get("name", "")] += [weight for weight in group["params"] if weight.requires_grad]
        return sets

    def _in_memory(self, work: Callable[[TensorDict], T], batch: TensorDict) -> T:
        """Do the work again, with half the token budget, for as long as it runs out of memory."""
        while True:
            self.optimizer.zero_grad()
            try:
                return work(batch)
            except PartialGradient:  # The objective differentiates by itself, so each pass must have its whole graph.
                self.objective.model.backbone.takes_trunks = False
                continue
            except torch.OutOfMemoryError as error:
                budget = self.token_budget or default_token_budget(self.objective.model.backbone, batch, trunks=True)
                if budget <= batch["length"].max():
                    raise RunError(
                        f"One row of {int(batch['length'].max())} tokens does not fit in memory. "
                        "Try --gradient_checkpointing true, LoRA, or shorter completions."
                    ) from error
                if ranks.joined():  # The others are waiting in the middle of a pass.
                    raise RunError(f"Out of memory. Resume with --token_budget {budget // 2}.") from error
            self.token_budget = budget // 2
            logger.warning("Out of memory. Doing the update again with a token budget of %d.", self.token_budget)

    def _accumulate(self, batch: TensorDict) -> Values:
        totals = Totals()

        def work(rows: Tensor | None, part: TensorDict) -> None:
            output = self.objective(part)
            if torch.is_grad_enabled():
                (total_loss(output) * (self.loss_scale.factor * (rows is not None))).backward()
            if rows is not None:
                totals.add(output)
            background.run_queued()  # In async runs, the rewards and envs that need this thread.

        backbones = list(dict.fromkeys(model.backbone for model in (self.objective.model, *self._models())))
        # Rows without a gradient are still scored, so that the metrics cover the whole batch.
        with torch.enable_grad():
            learns = self.objective.learning_rows(batch)
            for_each_pass(work, batch, backbones, self.token_budget, self.objective.pass_unit, learns)
        return totals.values(over_ranks=True)


def _finish_gradients(weights: list[Tensor], scale: float) -> Tensor:
    """Add the gradients over the ranks, take the loss's ``scale`` out of them, and return their norm."""
    gradients = [gradient(weight) for weight in weights]  # Zeros, where a backward pass was skipped.
    if ranks.joined():
        sharding.add_over_ranks(gradients)
    for grad in gradients if scale != 1 else ():
        grad.div_(scale)
    return sharding.total_norm(gradients)
