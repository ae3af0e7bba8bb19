"""Envs, tools, built-in tasks and adapters."""

from collections.abc import Callable

from rlkit.envs.adapters.gymnasium import GymEnv, gym_tasks
from rlkit.envs.adapters.openenv import OpenEnv
from rlkit.envs.adapters.reasoning_gym import reasoning_gym_tasks
from rlkit.envs.adapters.textarena import TextArenaEnv, textarena_tasks
from rlkit.envs.adapters.trl import TRLEnv
from rlkit.envs.adapters.verifiers import verifiers_tasks
from rlkit.envs.builtin.arithmetic import arithmetic
from rlkit.envs.builtin.calculator import calculator, calculator_demonstrations
from rlkit.envs.builtin.countdown import countdown
from rlkit.envs.builtin.guess_number import guess_number
from rlkit.envs.builtin.instructions import instructions
from rlkit.envs.builtin.nim import nim
from rlkit.envs.builtin.published import code, gsm8k, math
from rlkit.envs.builtin.shapes import shapes
from rlkit.envs.builtin.unit_tests import unit_test_reward
from rlkit.envs.check import check_env
from rlkit.envs.env import Env, Step
from rlkit.envs.tools import TOOLS
from rlkit.envs.tools.mcp_tools import MCPTools
from rlkit.envs.tools.python import python_tool
from rlkit.envs.tools.sandbox import Sandbox
from rlkit.envs.tools.tool import Tool, ToolError
from rlkit.envs.tools.tool_env import ToolEnv
from rlkit.tasks.messages import Message, Prompt
from rlkit.tasks.mixture import Mixture
from rlkit.tasks.sources import read_rows
from rlkit.tasks.task import Task, TaskSource
from rlkit.tasks.tasks import Tasks

BUILT_IN: dict[str, Callable[..., Tasks | Env]] = {
    "arithmetic": arithmetic,
    "calculator": calculator,
    "code": code,
    "countdown": countdown,
    "gsm8k": gsm8k,
    "guess_number": guess_number,
    "instructions": instructions,
    "math": math,
    "nim": nim,
    "openenv": OpenEnv,
    "reasoning_gym": reasoning_gym_tasks,
    "shapes": shapes,
    "textarena": textarena_tasks,
    "verifiers": verifiers_tasks,
}
"""What ``--env NAME`` selects: an env's class, or ``make(split="train" or "test", seed=0, **options)``."""

__all__ = [
    "BUILT_IN",
    "TOOLS",
    "Env",
    "GymEnv",
    "MCPTools",
    "Message",
    "Mixture",
    "OpenEnv",
    "Prompt",
    "Sandbox",
    "Step",
    "TRLEnv",
    "Task",
    "TaskSource",
    "Tasks",
    "TextArenaEnv",
    "Tool",
    "ToolEnv",
    "ToolError",
    "arithmetic",
    "calculator",
    "calculator_demonstrations",
    "check_env",
    "code",
    "countdown",
    "gsm8k",
    "guess_number",
    "gym_tasks",
    "instructions",
    "math",
    "nim",
    "python_tool",
    "read_rows",
    "reasoning_gym_tasks",
    "shapes",
    "textarena_tasks",
    "unit_test_reward",
    "verifiers_tasks",
]
