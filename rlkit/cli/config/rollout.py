from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from rlkit.cli.config.tasks import TaskConfig
from rlkit.errors import InputError

_TURNS = 16


@dataclass(kw_only=True)
class RolloutConfig(TaskConfig):
    num_generations: int = 8
    """Rollouts (episodes) per prompt: the group size."""
    max_completion_length: int | None = None
    """The most generated tokens per episode, over all turns. By default 256, 20 on the sums, and 4,096 for an agent."""
    max_prompt_length: int | None = None
    """A prompt with more tokens is skipped, never truncated, and counted in prompts/skipped."""
    max_turn_length: int | None = None
    """The most tokens of one turn. For an agent without --max_completion_length, 1,024 by default."""
    max_turns: int | None = None
    """The most turns of an episode: 16 by default, and 64 for an agent, whose every call counts."""
    env_timeout: float = 300.0
    """Seconds for one call of an env, or between two calls that an agent makes."""
    episode_timeout: float | None = None
    """Seconds for a whole episode."""
    temperature: float = 1.0
    """The sampling temperature. Log-probs are computed at the same temperature."""
    top_p: float = 1.0
    """Nucleus sampling: sample from the likeliest tokens that together reach this probability."""
    top_k: int = 0
    """Sample from only this many of the likeliest tokens; 0 turns it off."""
    stop: list[str] = field(default_factory=list)
    """Strings that end a turn."""
    stop_token_ids: list[int] = field(default_factory=list)
    """Token ids that end a turn, in addition to the model's EOS tokens."""
    ignore_eos: bool = False
    """Do not stop at the model's EOS tokens."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_completion_length is None and self.agent:
            self.max_turn_length = 1024 if self.max_turn_length is None else self.max_turn_length
            self.max_completion_length = max(4096, self.max_turn_length)
        elif self.max_completion_length is None:
            self.max_completion_length = 20 if self.on_default_task and not self.tools else 256
        if self.max_turns is None:
            self.max_turns = 64 if self.agent else _TURNS
        self.at_least(
            1, "num_generations", "max_completion_length", "max_prompt_length", "max_turn_length", "max_turns"
        )
        self.at_least(0, "temperature", "top_k")
        self.at_least(1e-3, "env_timeout", "episode_timeout")
        if not 0 < self.top_p <= 1:
            raise InputError(f"--top_p must be above 0 and at most 1, not {self.top_p}.")
        turns = ["max_turn_length", "env_timeout", "episode_timeout", *["max_turns"] * (self.max_turns != _TURNS)]
        has_turns = self.env or self.tools or self.agent or self.environment_factory
        self.only_with(has_turns, "--env, --tools or --agent", *turns)

    def rollout_settings(self) -> dict[str, Any]:
        """For ``Collector`` and ``Evaluator``."""
        return self.values("seed", "raw_prompts", "chat_template_kwargs", *RolloutConfig.__annotations__)
