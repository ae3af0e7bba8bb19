"""The learner, and what surrounds a training loop."""

from rlkit.training.evaluation import Evaluate, Evaluator
from rlkit.training.held_out_loss import HeldOutLoss
from rlkit.training.held_out_sets import HeldOutSets
from rlkit.training.learner import Learner
from rlkit.training.metrics import batch_metrics
from rlkit.training.run import Run
from rlkit.training.schedule import Schedule

__all__ = ["Evaluate", "Evaluator", "HeldOutLoss", "HeldOutSets", "Learner", "Run", "Schedule", "batch_metrics"]
