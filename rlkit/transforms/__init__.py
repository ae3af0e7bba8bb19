"""Batch in, batch out."""

from rlkit.transforms.advantage import GroupAdvantage
from rlkit.transforms.scoring import OldLogProb
from rlkit.transforms.transform import Transform

__all__ = ["GroupAdvantage", "OldLogProb", "Transform"]
