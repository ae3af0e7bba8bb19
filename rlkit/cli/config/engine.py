from __future__ import annotations

from dataclasses import dataclass

import rlkit
from rlkit.cli.config.base import BaseConfig


@dataclass(kw_only=True)
class EngineConfig(BaseConfig):
    engine_memory_gb: float | None = None
    """For the engine's keys and values; a quarter of the device's memory by default."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1e-6, "engine_memory_gb")

    def build_engine(self, policy: rlkit.Policy) -> rlkit.engines.Engine:
        return rlkit.LocalEngine(policy, int(self.engine_memory_gb * 1e9) if self.engine_memory_gb else None)
