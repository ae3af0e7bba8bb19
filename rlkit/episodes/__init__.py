"""Episodes (rollouts): recording one as calls to the policy, and running many concurrently."""

from rlkit.episodes.agents import Command, Endpoint
from rlkit.episodes.group import Group
from rlkit.episodes.runner import EpisodeRunner
from rlkit.episodes.session import ContextFull, LimitReached, Session
from rlkit.episodes.settings import RolloutSettings
from rlkit.episodes.trace import Call, Trace, to_rows
from rlkit.model_input import Media, ModelInput

__all__ = [
    "Call",
    "Command",
    "ContextFull",
    "Endpoint",
    "EpisodeRunner",
    "Group",
    "LimitReached",
    "Media",
    "ModelInput",
    "RolloutSettings",
    "Session",
    "Trace",
    "to_rows",
]
