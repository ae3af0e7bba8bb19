"""``transformers`` models as policies, critics and reward models."""

from rlkit.models.lora import LoRA
from rlkit.models.micro_batches import micro_batches
from rlkit.models.policy import Policy, Scores

__all__ = ["LoRA", "Policy", "Scores", "micro_batches"]
