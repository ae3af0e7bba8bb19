"""Inference engines: given a prompt's token ids, they return sampled ids, log-probs and a stop reason."""

from rlkit.engines.engine import Engine, Generation, Request, Sampling
from rlkit.engines.external.sglang_server import SGLangServerEngine
from rlkit.engines.external.vllm import VLLMEngine
from rlkit.engines.external.vllm_server import VLLMServerEngine
from rlkit.engines.local.engine import LocalEngine

__all__ = [
    "Engine",
    "Generation",
    "LocalEngine",
    "Request",
    "SGLangServerEngine",
    "Sampling",
    "VLLMEngine",
    "VLLMServerEngine",
]
