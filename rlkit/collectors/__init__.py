"""Turns messages into batches."""

from rlkit.collectors.collector import Collector
from rlkit.collectors.rollout import Rollout

__all__ = ["Collector", "Rollout"]
