"""Tasks and episodes, in messages."""

from rlkit.envs.env import Env, Message, Prompt, Step, Task, TaskSource
from rlkit.envs.tasks import Tasks

__all__ = ["Env", "Message", "Prompt", "Step", "Task", "TaskSource", "Tasks"]
