from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import rlkit
from rlkit.cli.config.data import DataConfig
from rlkit.cli.config.learner import LearnerConfig
from rlkit.cli.config.prompts import PromptConfig
from rlkit.errors import InputError


@dataclass(kw_only=True)
class ConversationConfig(LearnerConfig, DataConfig):
    prompts_per_step: int = 8
    """The batch size: conversations, or preference pairs, in each step, over all GPUs."""
    max_length: int | None = None
    """A conversation with more tokens is skipped, never truncated. By default, the model's context length."""

    pairs = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "prompts_per_step", "max_length")
        self.only_with(self.data, "--data", "eval_data")
        self.only_with_held_out()

    def memory_settings(self) -> dict[str, Any]:
        rows = {"prompts": self.prompts_per_step, "rows_per_prompt": 2 if self.pairs else 1}
        length = {"prompt_length": 0, "completion_length": self.max_length} if self.max_length else {}
        return super().memory_settings() | rows | length

    def generated(self, split: str) -> list[dict[str, Any]]:
        """The rows of a run without ``--data``."""
        from rlkit.envs.builtin.stored_sums import sum_demonstrations, sum_preferences

        return (sum_preferences if self.pairs else sum_demonstrations)(split, self.seed)

    def build_conversations(self) -> tuple[rlkit.Conversations, Any]:
        """The conversations to train on, and any that are held out: one set, or several by name."""

        def read(source: Any, split: str | None = None) -> rlkit.Conversations:
            return rlkit.Conversations(source, pairs=self.pairs, split=split, **self.data_settings())

        train = read(self.data or self.generated("train"), self.split)
        self.count_steps(train.size, self.prompts_per_step)
        return train, self.read_held_out(read) if self.data else read(self.generated("test"))

    def text_settings(self) -> dict[str, Any]:
        """How a conversation becomes tokens."""
        return {"whole_texts": True}

    def build_collector(self, conversations: rlkit.Conversations, model: Any) -> rlkit.ConversationCollector:
        context = model.backbone.context_length
        if self.max_length and context and self.max_length > context:
            raise InputError(f"--max_length {self.max_length} is more than the model's context of {context} tokens.")
        settings: dict[str, Any] = self.text_settings() | {"max_length": self.max_length or context}
        tokenizer = model.processor or model.tokenizer
        return rlkit.ConversationCollector(conversations, tokenizer, self.prompts_per_step, **settings)

    def build_evaluator(
        self,
        conversations: Any,
        objective: rlkit.objectives.Objective,
        transform: Callable[[Any], Any] = lambda batch: batch,
    ) -> rlkit.training.Evaluate | None:
        def build(one: rlkit.Conversations) -> rlkit.training.HeldOutLoss:
            collector = self.build_collector(one, objective.model)
            batches = [transform(batch) for batch in collector.batches(self.eval_prompts)]
            return rlkit.training.HeldOutLoss(objective, batches, self.token_budget, collector.metrics)

        return self.evaluator_for(conversations, build)


@dataclass(kw_only=True)
class ChatConfig(ConversationConfig, PromptConfig):
    """For a policy, which learns each turn in the context that it would sample it in."""

    def text_settings(self) -> dict[str, Any]:
        return self.values(*PromptConfig.__annotations__)
