"""The learner, and what surrounds a training loop."""

from rlkit.training.evaluation import Evaluator
from rlkit.training.learner import Learner
from rlkit.training.metrics import batch_metrics
from rlkit.training.run import Run
from rlkit.training.schedule import Schedule

__all__ = ["Evaluator", "Learner", "Run", "Schedule", "batch_metrics"]
