"""Several held-out sets, each with metrics of its own."""

from __future__ import annotations

import re
import statistics
from collections.abc import Mapping
from typing import Any

from tensordict import TensorDict

from rlkit.data import ROLE_STRIDE, cat, column
from rlkit.data.batch import as_column
from rlkit.errors import InputError
from rlkit.training.evaluation import Evaluate


class HeldOutSets:
    """Evaluates on each set in turn, and puts its metrics under ``sets/<name>/``.

    ``reward`` and ``loss`` are means over the sets, which weigh the same whatever their sizes.

    Args:
        evaluators: An ``Evaluator`` or a ``HeldOutLoss`` for each name.
    """

    def __init__(self, evaluators: Mapping[str, Evaluate]) -> None:
        if not evaluators or not all(isinstance(name, str) and re.fullmatch(r"[\w.-]+", name) for name in evaluators):
            raise InputError(f"Name each held-out set with letters, digits, _, . or -. Got {list(evaluators)}.")
        self.evaluators = dict(evaluators)

    def __call__(self) -> tuple[dict[str, float], TensorDict | None]:
        """The metrics, and all episodes as one batch, whose ``task`` starts with the name of the set."""
        results = {name: evaluate() for name, evaluate in self.evaluators.items()}
        each = [metrics for metrics, _ in results.values()]
        combined: dict[str, Any] = {
            "reward": statistics.fmean,
            "loss": statistics.fmean,
            "episodes": sum,
            "unscored": sum,
        }
        metrics = {key: how([x[key] for x in each]) for key, how in combined.items() if all(key in x for x in each)}
        batches: list[TensorDict] = []
        for name, (own, batch) in results.items():
            metrics |= {f"sets/{name}/{key}": value for key, value in own.items()}
            if batch is not None:
                sources = column(batch, "task") if batch.get("task", None) is not None else [None] * len(batch)
                batch = batch.exclude("task").set("task", as_column(f"{name}/{x}" if x else name for x in sources))
                for key in ("group", "episode") if batches else ():
                    batch[key] = batch[key] + (batches[-1][key] % ROLE_STRIDE).max() + 1
                batches.append(batch)
        return metrics, cat(batches) if batches else None

    def state_dict(self) -> dict[str, Any]:
        return {name: one.state_dict() for name, one in self.evaluators.items() if hasattr(one, "state_dict")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, one in self.evaluators.items():
            if name in state and hasattr(one, "load_state_dict"):
                one.load_state_dict(state[name])
