"""Batch in, batch out."""

from rlkit.transforms.advantage import GroupAdvantage
from rlkit.transforms.scoring import OldLogProb, ReferenceLogProb
from rlkit.transforms.selection import TopK
from rlkit.transforms.transform import Transform

__all__ = ["GroupAdvantage", "OldLogProb", "ReferenceLogProb", "TopK", "Transform"]
