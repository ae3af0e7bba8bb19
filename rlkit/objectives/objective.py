"""What a learner asks of a loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.data import masked_rows, require, sum_by
from rlkit.data.batch import Key
from rlkit.objectives.aggregation import Aggregation, TokenMean
from rlkit.process import keeping_environment, keeping_start_method

with keeping_start_method(), keeping_environment():
    from torchrl.objectives import LossModule


class Objective(LossModule):
    """A loss that is a weighted sum over rows, so that it can be accumulated over micro-batches and ranks.

    ``loss(batch)`` returns scalars under ``loss_*`` keys; their sum is what to minimise. Under ``metrics`` are
    detached vectors, a value per token or per episode. The learner joins them and logs their mean or, for a name
    that ends in ``/min`` or ``/max``, that extreme.

    A subclass names its ``in_keys`` and writes ``losses``. Under a learner, all its passes with a gradient must use
    the same weights: see ``Backbone.accumulate``.

    Args:
        model: What is trained: a ``Policy``, or another module with a ``backbone``.
        aggregation: How token losses are averaged.

    Attributes:
        unit: Rows with the same value of this key stay in one micro-batch, unless ``splits_episodes``.
        splits_episodes: Whether no row's loss or metrics depend on another's, so that an episode's rows may go in
            different passes. A subclass with its own ``losses`` or ``terms`` has to say so itself.
    """

    in_keys: Sequence[Key] = ()
    unit = "episode"
    splits_episodes = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if vars(cls).keys() & {"forward", "losses", "terms", "unit"} and "splits_episodes" not in vars(cls):
            cls.splits_episodes = False

    def __init__(self, model: Any, aggregation: Aggregation | None = None) -> None:
        super().__init__()
        self.model = model
        self.aggregation = aggregation or TokenMean()

    def forward(self, batch: TensorDict) -> TensorDict:
        require(batch, self.in_keys, type(self).__name__)
        if "loss_weight" not in batch.keys():  # noqa: SIM118
            batch = self.weigh(batch)
        losses, metrics = self.losses(batch)
        detached = {name: values.detach().flatten().float() for name, values in metrics.items()}
        return TensorDict({**losses, "metrics": detached}, batch_size=[])

    def losses(self, batch: TensorDict) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The ``loss_*`` scalars and the metrics of some rows. ``self.add_up`` makes a scalar of token losses."""
        raise NotImplementedError

    def add_up(self, token_losses: Tensor, batch: TensorDict) -> Tensor:
        """``[N, T] -> []``: the weighted sum over sampled tokens."""
        sampled, weight = (batch[key].to(token_losses.device) for key in (("tokens", "sampled"), "loss_weight"))
        return torch.where(sampled, token_losses, 0).sum(1) @ weight

    def weigh(self, batch: TensorDict) -> TensorDict:
        """A shallow copy with ``loss_weight`` ``[N]``, the weight of each of a row's tokens in one optimiser step.

        Slices of the result give losses that add up to that of the whole. Rows where ``masked`` is true weigh
        nothing, and are not counted.
        """
        counted = ~masked_rows(batch)
        return batch.exclude("loss_weight").set("loss_weight", self.aggregation(batch, counted).float() * counted)

    def needs_gradient(self, batch: TensorDict) -> Tensor:
        """``[N]``, for a weighed batch: false where a row's gradient is sure to be 0, and needs no backward pass."""
        return batch["loss_weight"] != 0

    @property
    def pass_unit(self) -> str | None:
        """The key whose rows must share a pass, if there is one."""
        return None if self.splits_episodes else self.unit

    def learning_rows(self, batch: TensorDict) -> Tensor:
        """``needs_gradient``, for whole units."""
        return sum_by(self.needs_gradient(batch).long(), batch[self.unit]) > 0

    def before_updates(self, batch: TensorDict, token_budget: int | None) -> TensorDict:
        """Called on each weighed mini-batch before the first of several updates, to record what that will change."""
        return batch

    def parameter_groups(self) -> list[dict[str, Any]]:
        """For the optimiser. Each is clipped on its own; one with a ``name`` logs ``<name>/grad_norm``."""
        return [{"params": [weight for weight in self.parameters() if weight.requires_grad]}]
