from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from rlkit.cli.config.base import BaseConfig


@dataclass(kw_only=True)
class PromptConfig(BaseConfig):
    system_prompt: str | None = None
    """A system message for each prompt that has none."""
    raw_prompts: bool = False
    """Do not apply the chat template to string prompts. By default, a string becomes a user message."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the chat template, such as {enable_thinking: false}."""
