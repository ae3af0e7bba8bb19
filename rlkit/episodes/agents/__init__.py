"""Agents: programs that call the policy as they would call a model's API."""

from rlkit.episodes.agents.command import Command
from rlkit.episodes.agents.handle import Completion, Endpoint, EpisodeEnded, Reply

__all__ = ["Command", "Completion", "Endpoint", "EpisodeEnded", "Reply"]
