"""Batch in, loss out."""

from rlkit.objectives.aggregation import Constant, SequenceMean, TokenMean
from rlkit.objectives.grpo import GRPOLoss
from rlkit.objectives.objective import Objective
from rlkit.objectives.trust_regions import Clip

__all__ = ["Clip", "Constant", "GRPOLoss", "Objective", "SequenceMean", "TokenMean"]
