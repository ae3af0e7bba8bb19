from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

import rlkit
from rlkit.cli.config.base import PATH, BaseConfig
from rlkit.errors import InputError


@dataclass(kw_only=True)
class EngineConfig(BaseConfig):
    engine: Literal["local", "vllm", "vllm-server", "sglang-server"] = "local"
    """The inference engine for rollouts: rlkit's own, vLLM in this process, or servers that you have started."""
    engine_memory_gb: float | None = None
    """The size of the KV cache. By default a quarter of the device's memory, or 2 GiB for vLLM on a CPU."""
    vllm_kwargs: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for vllm.LLM, such as {max_model_len: 4096}."""
    engine_urls: list[str] = field(default_factory=list)
    """The servers, such as http://127.0.0.1:8000. The run overwrites their weights."""
    engine_weights_dir: str | None = field(default=None, metadata=PATH)
    """Where weight updates are written for the servers, which must see it too. By default, the temporary folder."""
    engine_timeout: float = 300.0
    """Seconds to wait for a server's answer or next token before the run stops."""
    engine_send_adapter: bool | None = None
    """Send servers only the LoRA adapter. By default only in float32, since bfloat16 rounds a small adapter away."""
    routing_replay: bool = True
    """Train an MoE model with the experts that the engine chose. Works with the local engine, and vLLM on a GPU."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1e-6, "engine_memory_gb", "engine_timeout")
        remote = self.engine.endswith("-server")
        self.only_with(not remote, "--engine local or vllm", "engine_memory_gb")
        self.only_with(self.engine == "vllm", "--engine vllm", "vllm_kwargs")
        of_servers = ("engine_urls", "engine_weights_dir", "engine_timeout", "engine_send_adapter")
        self.only_with(remote, "--engine vllm-server or sglang-server", *of_servers)
        if remote and not self.engine_urls:
            raise InputError(f"--engine {self.engine} needs --engine_urls, such as http://127.0.0.1:8000.")

    @property
    def memory_budget(self) -> int | None:
        return int(self.engine_memory_gb * 1e9) if self.engine_memory_gb else None

    def build_engine(self, policy: rlkit.Policy, index: int = 0, count: int = 1) -> rlkit.engines.Engine:
        """The engine of one of ``count`` Ray workers, to which servers are dealt out. Ranks share all of them."""
        if self.engine == "local":
            return rlkit.LocalEngine(policy, self.memory_budget, routing_replay=self.routing_replay)
        if self.engine == "vllm":
            return rlkit.VLLMEngine(policy, self.memory_budget, self.routing_replay, **self.vllm_kwargs)
        if len(self.engine_urls) % count:
            raise InputError(f"Each of {count} workers needs as many servers of its own in --engine_urls.")
        kind = rlkit.VLLMServerEngine if self.engine == "vllm-server" else rlkit.SGLangServerEngine
        urls = self.engine_urls[index::count]
        return kind(
            policy,
            urls,
            weights_dir=self.engine_weights_dir,
            timeout=self.engine_timeout,
            send_adapter=self.engine_send_adapter,
        )
