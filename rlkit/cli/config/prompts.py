from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from rlkit.cli.config.base import BaseConfig


@dataclass(kw_only=True)
class PromptConfig(BaseConfig):
    system_prompt: str | None = None
    """Put before each prompt that has no system message."""
    raw_prompts: bool = False
    """Give the model a string prompt as it is, and not as a user message."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """For the chat template, such as {enable_thinking: false}."""
