"""The limits of episodes, and how they are sampled."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from rlkit.engines import Sampling
from rlkit.errors import InputError


@dataclass(frozen=True)
class RolloutSettings:
    """The settings of a group of episodes.

    Attributes:
        num_generations: Rollouts per prompt: the group size.
        max_completion_length: The most tokens that an episode may sample. Its stop reason is then ``"length"``.
        max_turn_length: The most tokens of one turn. A truncated turn is still passed to the env. If that
            is the last turn, the stop reason is ``"length"``.
        max_turns: The most turns. The stop reason is then ``"max_turns"``.
        max_prompt_length: A longer prompt is skipped and counted, as is one that fills the model's context.
        env_timeout: Seconds for one call of an env, without its time in a queue. The episode then ends with
            ``"timeout"``, not scored.
        episode_timeout: The same for a whole episode, checked whenever it is not sampling.
        sampling: The sampling parameters.
        raw_prompts: Give the model a string prompt as it is, and not as a user message.
        chat_template_kwargs: For the chat template, such as ``enable_thinking``.
        seed: Seeds each request, together with the task's id, the sample and the turn.
        min_generations: Sample this many episodes first, and the others only if their rewards differ.
    """

    num_generations: int = 8
    max_completion_length: int = 256
    max_turn_length: int | None = None
    max_turns: int = 16
    max_prompt_length: int | None = None
    env_timeout: float = 300.0
    episode_timeout: float | None = None
    sampling: Sampling = field(default_factory=Sampling)
    raw_prompts: bool = False
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    min_generations: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_limit = name.startswith(("num_", "max_")) or name.endswith("timeout")
            if is_limit and value is not None and not value > 0:
                raise InputError(f"{name} must be above 0, not {value}.")
        if self.min_generations is not None and not 2 <= self.min_generations <= self.num_generations:
            raise InputError(f"min_generations must be from 2 to num_generations, not {self.min_generations}.")


def make_settings(**settings: Any) -> RolloutSettings:
    """``RolloutSettings`` from its own fields and those of ``Sampling``, side by side."""
    sampling = {x.name: settings.pop(x.name) for x in fields(Sampling) if x.name in settings}
    if unknown := settings.keys() - {x.name for x in fields(RolloutSettings)}:
        names = ", ".join(sorted(unknown))
        raise InputError(f"Unknown setting: {names}. See the fields of RolloutSettings and Sampling.")
    return RolloutSettings(sampling=replace(settings.pop("sampling", Sampling()), **sampling), **settings)
