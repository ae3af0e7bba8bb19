"""Collectors generate rollouts, score them, and yield them as batches."""

from rlkit.collectors.async_collector import AsyncCollector
from rlkit.collectors.collector import Collector
from rlkit.collectors.conversation_collector import ConversationCollector
from rlkit.collectors.ray.collector import RayCollector
from rlkit.episodes import RolloutSettings as Rollout
from rlkit.tasks.conversations import Conversations

__all__ = ["AsyncCollector", "Collector", "ConversationCollector", "Conversations", "RayCollector", "Rollout"]
