"""``transformers`` models as policies, critics and reward models."""

from rlkit.models.lora import LoRA
from rlkit.models.policy import Policy, Scores
from rlkit.models.reference import Reference, load_frozen
from rlkit.models.scalar import ScalarModel
from rlkit.models.value_head import ValueHead

__all__ = ["LoRA", "Policy", "Reference", "ScalarModel", "Scores", "ValueHead", "load_frozen"]
