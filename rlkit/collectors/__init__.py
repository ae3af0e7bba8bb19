"""Turns messages into batches."""

from rlkit.collectors.async_collector import AsyncCollector
from rlkit.collectors.collector import Collector
from rlkit.collectors.conversation_collector import ConversationCollector
from rlkit.collectors.conversations import Conversations
from rlkit.collectors.ray.collector import RayCollector
from rlkit.collectors.rollout import Rollout

__all__ = ["AsyncCollector", "Collector", "ConversationCollector", "Conversations", "RayCollector", "Rollout"]
