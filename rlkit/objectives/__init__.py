"""Loss functions, with their clipping, aggregation and importance sampling."""

from rlkit.objectives.aggregation import Constant, GroupMean, SequenceMean, TokenMean
from rlkit.objectives.corrections import Masked, Truncated
from rlkit.objectives.distill import DistillLoss, LogitDistillLoss
from rlkit.objectives.dpo import DPOLoss
from rlkit.objectives.dppo import DPPOLoss
from rlkit.objectives.grpo import GRPOLoss
from rlkit.objectives.objective import Objective
from rlkit.objectives.online import OnlineObjective, Pass
from rlkit.objectives.ppo import PPOLoss
from rlkit.objectives.reward_model import BradleyTerryLoss
from rlkit.objectives.score_centering import ScoreCenteringLoss
from rlkit.objectives.sft import SFTLoss
from rlkit.objectives.trust_regions import CISPO, SAPO, Clip

__all__ = [
    "CISPO",
    "SAPO",
    "BradleyTerryLoss",
    "Clip",
    "Constant",
    "DPOLoss",
    "DPPOLoss",
    "DistillLoss",
    "GRPOLoss",
    "GroupMean",
    "LogitDistillLoss",
    "Masked",
    "Objective",
    "OnlineObjective",
    "PPOLoss",
    "Pass",
    "SFTLoss",
    "ScoreCenteringLoss",
    "SequenceMean",
    "TokenMean",
    "Truncated",
]
