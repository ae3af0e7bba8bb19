"""``transformers`` models as policies, critics and reward models."""

from rlkit.models.lora import LoRA
from rlkit.models.micro_batches import micro_batches
from rlkit.models.policy import Policy, Scores
from rlkit.models.reference import Reference
from rlkit.models.scalar import ScalarModel

__all__ = ["LoRA", "Policy", "Reference", "ScalarModel", "Scores", "micro_batches"]
