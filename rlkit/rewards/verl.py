"""A reward in verl's convention, which scores one completion, as one that scores a group."""

from __future__ import annotations

import asyncio
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rlkit.background import traits
from rlkit.errors import InputError
from rlkit.rewards.text import Completion, completion_text

_FROM_THE_ROW = ("data_source", "ground_truth", "extra_info")


def is_verl(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters
    return "solution_str" in parameters and "completions" not in parameters


class VerlReward:
    """Calls ``compute_score(data_source, solution_str, ground_truth, extra_info)`` with those that it takes.

    It returns a number, or a dict with a ``score``. The dict's other numbers are logged as metrics, and the rest of it
    as columns.

    Attributes:
        call: The group's reward: async if the function is.
        parameters: What ``call`` needs, as a signature would say it.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.name, self.threadsafe = function, name, traits.is_threadsafe(function)
        self.call = self._score_at_once if traits.is_async(function) else self._score_in_turn
        own = dict(inspect.signature(function).parameters)
        del own["solution_str"]
        takes_all = any(p.kind is p.VAR_KEYWORD for p in own.values())
        self._optional = [x for x in _FROM_THE_ROW if x in own or takes_all]
        named = [p for p in own.values() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        keyword = inspect.Parameter.KEYWORD_ONLY
        self.parameters = [
            *(inspect.Parameter(x, keyword) for x in ("completions", "log_metric", "log_extra")),
            *(p for p in named if p.default is p.empty and p.name != "extra_info"),
            *(inspect.Parameter(x, keyword, default=None) for x in self._optional),
        ]

    def _score_in_turn(self, *, log_metric: Any, log_extra: Any, **given: Any) -> list[Any]:
        return self._scores([self.function(**case) for case in self._cases(**given)], log_metric, log_extra)

    async def _score_at_once(self, *, log_metric: Any, log_extra: Any, **given: Any) -> list[Any]:
        results = await asyncio.gather(*(self.function(**case) for case in self._cases(**given)))
        return self._scores(results, log_metric, log_extra)

    def _cases(self, completions: Sequence[Completion], **columns: Sequence[Any]) -> list[dict[str, Any]]:
        cases = []
        for i, completion in enumerate(completions):
            case = {name: values[i] for name, values in columns.items()}
            if "extra_info" in self._optional:
                case["extra_info"] = case.get("extra_info") or {}
            cases.append(case | {"solution_str": str(completion_text(completion))})
        return cases

    def _scores(self, results: Sequence[Any], log_metric: Any, log_extra: Any) -> list[Any]:
        parts = [result if isinstance(result, Mapping) else {"score": result} for result in results]
        if lacking := [part for part in parts if "score" not in part]:
            raise InputError(f'The reward {self.name} returned a dict without "score": {lacking[0]!r:.200}.')
        for key in dict.fromkeys(key for part in parts for key in part if key != "score"):
            values = [part.get(key) for part in parts]
            if all(isinstance(value, numbers.Real) for value in values):
                for value in values:
                    log_metric(f"rewards/{self.name}/{key}", value)
            else:
                log_extra(f"{self.name}/{key}", [None if value is None else str(value) for value in values])
        return [part["score"] for part in parts]
