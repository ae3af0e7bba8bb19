"""Token ids in; token ids, log-probs and a stop reason out."""

from rlkit.engines.engine import Engine, Generation, Request, Sampling
from rlkit.engines.local import LocalEngine

__all__ = ["Engine", "Generation", "LocalEngine", "Request", "Sampling"]
