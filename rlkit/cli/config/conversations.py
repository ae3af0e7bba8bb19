from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import rlkit
from rlkit.cli.config.base import PATH
from rlkit.cli.config.learner import LearnerConfig
from rlkit.errors import InputError


@dataclass(kw_only=True)
class ConversationConfig(LearnerConfig):
    data: str | None = field(default=None, metadata=PATH)
    """The conversations: a JSONL, JSON, CSV, TSV or Parquet file, or a hub id. Without it: generated sums."""
    split: str | None = None
    """The split of a hub dataset."""
    eval_data: str | None = field(default=None, metadata=PATH)
    """Held-out conversations, in the same form."""
    eval_split: str | None = None
    """The held-out split of a hub dataset."""
    eval_prompts: int | None = None
    """Evaluate on only the first so many held-out rows."""
    prompt_column: str | None = None
    """By default the first of prompt, question and problem."""
    columns: dict[str, str] = field(default_factory=dict)
    """New names for columns, as {old: new}."""
    prompts_per_step: int = 8
    """Rows of data in each batch."""
    max_length: int | None = None
    """A conversation with more tokens is skipped and counted; the model's context by default."""

    pairs = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "prompts_per_step", "eval_prompts", "max_length")
        self.only_with(self.data, "--data", "split", "eval_data", "eval_split", "prompt_column", "columns")
        self.only_with(self.eval_data or self.eval_split or not self.data, "--eval_data", "eval_steps", "eval_prompts")

    def generated(self, split: str) -> list[dict[str, Any]]:
        """The rows of a run without ``--data``."""
        from rlkit.envs.builtin.stored_sums import sum_demonstrations, sum_preferences

        return (sum_preferences if self.pairs else sum_demonstrations)(split, self.seed)

    def build_conversations(self) -> tuple[rlkit.Conversations, rlkit.Conversations | None]:
        """The conversations to train on, and any that are held out."""

        def read(source: Any, split: str | None = None) -> rlkit.Conversations:
            names: dict[str, Any] = {"prompt_column": self.prompt_column, "columns": self.columns}
            return rlkit.Conversations(source, pairs=self.pairs, split=split, seed=self.seed, **names)

        if not self.data:
            return read(self.generated("train")), read(self.generated("test"))
        held_out = self.eval_data or (self.eval_split and self.data)
        return read(self.data, self.split), read(held_out, self.eval_split) if held_out else None

    def text_settings(self) -> dict[str, Any]:
        """How a conversation becomes tokens."""
        return {"whole_texts": True}

    def build_collector(self, conversations: rlkit.Conversations, model: Any) -> rlkit.ConversationCollector:
        context = model.backbone.context_length
        if self.max_length and context and self.max_length > context:
            raise InputError(f"--max_length {self.max_length} is more than the model's context of {context} tokens.")
        settings: dict[str, Any] = self.text_settings() | {"max_length": self.max_length or context}
        return rlkit.ConversationCollector(conversations, model.tokenizer, self.prompts_per_step, **settings)

    def build_evaluator(
        self,
        conversations: rlkit.Conversations | None,
        objective: rlkit.objectives.Objective,
        transform: Callable[[Any], Any] = lambda batch: batch,
    ) -> rlkit.training.HeldOutLoss | None:
        if conversations is None:
            return None
        collector = self.build_collector(conversations, objective.model)
        batch = transform(collector.once(self.eval_prompts))
        return rlkit.training.HeldOutLoss(objective, batch, self.token_budget, collector.metrics)


@dataclass(kw_only=True)
class ChatConfig(ConversationConfig):
    """For a policy, which learns each turn in the context that it would sample it in."""

    system_prompt: str | None = None
    """Put before each prompt that has no system message."""
    raw_prompts: bool = False
    """Give the model a string prompt as it is, and not as a user message."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """For the chat template, such as {enable_thinking: false}."""

    def text_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ChatConfig.__annotations__}
