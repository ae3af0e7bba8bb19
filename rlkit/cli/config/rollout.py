from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from rlkit.cli.config.tasks import TaskConfig
from rlkit.errors import InputError


@dataclass(kw_only=True)
class RolloutConfig(TaskConfig):
    num_generations: int = 8
    """Episodes for each prompt."""
    max_completion_length: int | None = None
    """The most tokens that an episode may sample: 256 by default, and 20 on the generated sums."""
    max_prompt_length: int | None = None
    """A longer prompt is skipped and counted."""
    max_turn_length: int | None = None
    """The most tokens of one turn."""
    max_turns: int = 16
    """The most turns of an episode."""
    env_timeout: float = 300.0
    """Seconds for one call of an env."""
    episode_timeout: float | None = None
    """Seconds for a whole episode."""
    temperature: float = 1.0
    """For sampling and for scoring."""
    top_p: float = 1.0
    """Sample from the likeliest tokens that together reach this probability."""
    top_k: int = 0
    """Sample from this many tokens; 0 is all."""
    stop: list[str] = field(default_factory=list)
    """Strings that end a turn."""
    stop_token_ids: list[int] = field(default_factory=list)
    """Tokens that end a turn, beside the model's own."""
    ignore_eos: bool = False
    """Do not stop at the model's own end tokens."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_completion_length is None:
            self.max_completion_length = 20 if self.on_default_task and not self.tools else 256
        self.at_least(
            1, "num_generations", "max_completion_length", "max_prompt_length", "max_turn_length", "max_turns"
        )
        self.at_least(0, "temperature", "top_k")
        self.at_least(1e-3, "env_timeout", "episode_timeout")
        if not 0 < self.top_p <= 1:
            raise InputError(f"--top_p must be above 0 and at most 1, not {self.top_p}.")
        turns = ("max_turn_length", "max_turns", "env_timeout", "episode_timeout")
        self.only_with(self.env or self.tools, "--env or --tools", *turns)

    def rollout_settings(self) -> dict[str, Any]:
        """For ``Collector`` and ``Evaluator``."""
        return self.values("seed", "raw_prompts", "chat_template_kwargs", *RolloutConfig.__annotations__)
