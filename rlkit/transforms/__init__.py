"""Transforms of a batch: log-probs, reward shaping, advantages and filters."""

from rlkit.transforms.advantage import GroupAdvantage, LeaveOneOutAdvantage, MaskZeroAdvantage, PerRewardAdvantage
from rlkit.transforms.returns import GAE, BatchAdvantage
from rlkit.transforms.scoring import CriticValue, OldLogProb, ReferenceLogProb
from rlkit.transforms.selection import TopK
from rlkit.transforms.shaping import KLPenalty, MaskTruncated, OverlongPenalty, TruncationPenalty, WeightedReward
from rlkit.transforms.token_rewards import set_reward, token_rewards
from rlkit.transforms.transform import Transform

__all__ = [
    "GAE",
    "BatchAdvantage",
    "CriticValue",
    "GroupAdvantage",
    "KLPenalty",
    "LeaveOneOutAdvantage",
    "MaskTruncated",
    "MaskZeroAdvantage",
    "OldLogProb",
    "OverlongPenalty",
    "PerRewardAdvantage",
    "ReferenceLogProb",
    "TopK",
    "Transform",
    "TruncationPenalty",
    "WeightedReward",
    "set_reward",
    "token_rewards",
]
