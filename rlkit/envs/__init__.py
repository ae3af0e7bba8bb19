"""Tasks and episodes, in messages."""

from rlkit.envs.builtin import BUILT_IN
from rlkit.envs.env import Env, Message, Prompt, Step, Task, TaskSource
from rlkit.envs.tasks import Tasks
from rlkit.envs.tools import TOOLS
from rlkit.envs.tools.mcp_tools import MCPTools
from rlkit.envs.tools.python import python_tool
from rlkit.envs.tools.sandbox import Sandbox
from rlkit.envs.tools.tool import Tool, ToolError
from rlkit.envs.tools.tool_env import ToolEnv

__all__ = [
    "BUILT_IN",
    "TOOLS",
    "Env",
    "MCPTools",
    "Message",
    "Prompt",
    "Sandbox",
    "Step",
    "Task",
    "TaskSource",
    "Tasks",
    "Tool",
    "ToolEnv",
    "ToolError",
    "python_tool",
]
