"""Flat groups of flags, each with the methods that build its parts. A recipe's ``Config`` inherits those it needs.

They reach the parts through the lazy ``rlkit`` module, so that checking a config does not wait for torch.
"""

from rlkit.cli.config.base import PATH, BaseConfig
from rlkit.cli.config.collector import CollectorConfig
from rlkit.cli.config.conversations import ChatConfig, ConversationConfig
from rlkit.cli.config.data import DataConfig
from rlkit.cli.config.engine import EngineConfig
from rlkit.cli.config.learner import LearnerConfig
from rlkit.cli.config.model import ModelConfig
from rlkit.cli.config.online import OnlineConfig
from rlkit.cli.config.policy_gradient import PolicyGradientConfig
from rlkit.cli.config.prompts import PromptConfig
from rlkit.cli.config.rollout import RolloutConfig
from rlkit.cli.config.run import RunConfig
from rlkit.cli.config.tasks import TaskConfig

__all__ = [
    "PATH",
    "BaseConfig",
    "ChatConfig",
    "CollectorConfig",
    "ConversationConfig",
    "DataConfig",
    "EngineConfig",
    "LearnerConfig",
    "ModelConfig",
    "OnlineConfig",
    "PolicyGradientConfig",
    "PromptConfig",
    "RolloutConfig",
    "RunConfig",
    "TaskConfig",
]
