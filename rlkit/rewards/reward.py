"""How one reward function is called, and what it must return: TRL's convention, or else verl's."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from rlkit import background
from rlkit.errors import InputError
from rlkit.pictures import as_pil
from rlkit.rewards.verl import VerlReward, is_verl

RewardFunction = Callable[..., Any]

STANDARD_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_ON_REQUEST = ("messages", "stop_reason", "full_prompts")
"""Given only to a reward that names them, so that ``**kwargs`` holds what it holds in TRL."""


class Reward:
    """A reward function with its weight, and what its signature says.

    Attributes:
        name: Its name in metrics.
        arguments: The arguments that it names.
    """

    def __init__(self, function: RewardFunction, weight: float) -> None:
        if not callable(function):
            raise InputError(f"A reward must be a function, not {function!r}.")
        inner = background.layers(function)[-1]
        self.function, self.weight = function, weight
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        parameters = list(inspect.signature(function).parameters.values())
        if is_verl(function):
            verl = VerlReward(function, self.name)
            self.function, parameters = verl.call, verl.parameters
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        if any(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in named):
            raise InputError(f'Rewards are called by keyword. Remove the "/" from the signature of {self.name}.')
        self.arguments = {p.name for p in named}
        self._required = [p.name for p in named if p.default is p.empty]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def check(self, columns: Sequence[str]) -> None:
        for argument in self._required:
            if argument not in (*STANDARD_ARGUMENTS, *_ON_REQUEST, "environments", *columns):
                raise InputError(
                    f'The reward {self.name} needs "{argument}", which is not a column of the data '
                    f"(other columns: {', '.join(columns) or 'none'}) nor one of {', '.join(STANDARD_ARGUMENTS)}. "
                    "Rename the argument or the column."
                )

    def select(self, arguments: Mapping[str, Any], columns: Collection[str]) -> dict[str, Any]:
        """The arguments that it takes. Lists are copies with PIL images, so that a reward cannot edit the batch."""
        return {
            name: _copy(name, value)
            for name, value in arguments.items()
            if name in self.arguments or (self._takes_all and (name in columns or name not in _ON_REQUEST))
        }

    def values(self, result: Any, size: int, lengths: Sequence[int] = ()) -> tuple[list[float], dict[int, list[float]]]:
        """What it returned for ``size`` completions, with NaN where it gave no score.

        Where it gave a value for each of a completion's tokens, the score is their sum, and the second result has
        them under the completion's number. ``lengths`` counts those tokens.
        """
        try:
            items = [_number_or_list(value) for value in _sequence(result)]
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                f"The reward {self.name} must return a list with a number or None per completion, or in its place a "
                f"list with a number per token. It returned {result!r:.200}."
            ) from None
        if len(items) != size:
            raise InputError(f"The reward {self.name} returned {len(items)} values for {size} completions.")
        tokens = {i: item for i, item in enumerate(items) if isinstance(item, list)}
        for i, own in tokens.items():
            if len(own) != (length := lengths[i] if lengths else 0):
                raise InputError(
                    f"The reward {self.name} returned {len(own)} values for a completion of {length} tokens. "
                    "Return one number, or one for each of its completion_ids."
                )
            if not all(map(math.isfinite, own)):
                raise InputError(f"The reward {self.name} gave a token a value that is not finite. For none, give 0.")
        values = [sum(item) if isinstance(item, list) else item for item in items]
        if infinite := next(filter(math.isinf, values), None):
            raise InputError(
                f"The reward {self.name} returned {infinite}. Return a finite number, or None for no score."
            )
        return values, tokens


def _number_or_list(value: Any) -> float | list[float]:
    try:
        return math.nan if value is None else float(value)
    except (TypeError, ValueError, RuntimeError):  # The last two are a tensor's.
        return [float(x) for x in _sequence(value)]


def _sequence(value: Any) -> Any:
    if isinstance(value, str | Mapping):
        raise TypeError
    return value


def _copy(name: str, value: Any) -> Any:
    if name == "environments":  # Live objects, which may hold connections.
        return list(value)
    if name == "completion_ids":  # deepcopy would visit every id.
        return [list(ids) for ids in value]
    return as_pil(value) if isinstance(value, list) else value
