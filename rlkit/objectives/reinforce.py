"""Policy gradients that are measured against the engine, with no old policy in between."""

from __future__ import annotations

from collections.abc import Sequence

from tensordict import TensorDict
from torch import Tensor

from rlkit.data.batch import Key
from rlkit.objectives.online import OnlineObjective


class Reinforce(OnlineObjective):
    """Its ``correction`` is of current / engine, so later updates on a batch need no pass for old log-probs."""

    in_keys: Sequence[Key] = (("tokens", "advantage"), ("tokens", "engine_log_prob"))

    def losses(self, batch: TensorDict) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        return super().losses(batch.exclude(("tokens", "old_log_prob")))

    def before_updates(self, batch: TensorDict, token_budget: int | None) -> TensorDict:
        return batch

    def needs_gradient(self, batch: TensorDict) -> Tensor:
        return super().needs_gradient(batch) & self._has_signal(batch)
