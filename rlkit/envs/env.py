"""What a collector asks of an env."""

from __future__ import annotations

from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from rlkit.tasks.messages import Message, Prompt
from rlkit.tasks.task import Task


@dataclass(frozen=True)
class Step:
    """An env's answer to one turn of the model.

    Attributes:
        messages: What the model reads next: tool results, the other player's move. A string is one user message.
        reward: This turn's reward. ``None`` gives none.
        done: Whether the episode is over.
        metrics: Numbers to add up over the episode. Their mean over episodes is logged under the same names.
    """

    messages: Sequence[Message] | str = ()
    reward: float | None = None
    done: bool = False
    metrics: Mapping[str, float] = field(default_factory=dict)


class Env(Protocol):
    """A multi-turn environment for one episode, which reads and writes chat messages. Each method may be ``async``.

    Three members are optional. ``tools``, read after ``reset``, is a list of JSON schemas for the chat
    template; with it, the model's tool calls are parsed into ``message["tool_calls"]``. ``on_episode_end(stop_reason)``
    is called after the last turn, also at a limit, and may return one more reward. ``close()`` is called when the
    episode ends, however it ends.
    """

    def reset(self, task: Task) -> Prompt | Awaitable[Prompt]:
        """Start the episode and return what the model reads first."""

    def step(self, message: Message) -> Step | Awaitable[Step]:
        """Answer the assistant's message."""
