"""Datasets from files and the Hugging Face hub, mixtures of them, and curricula."""

from rlkit.tasks.curriculum import DifficultyCurriculum
from rlkit.tasks.messages import Message, Prompt
from rlkit.tasks.mixture import Mixture
from rlkit.tasks.sources import held_out_split, read_rows
from rlkit.tasks.splits import TEST_SIZE
from rlkit.tasks.task import Task, TaskSource, report_rewards
from rlkit.tasks.tasks import Tasks

__all__ = [
    "TEST_SIZE",
    "DifficultyCurriculum",
    "Message",
    "Mixture",
    "Prompt",
    "Task",
    "TaskSource",
    "Tasks",
    "held_out_split",
    "read_rows",
    "report_rewards",
]
