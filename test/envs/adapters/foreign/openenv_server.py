"""Three envs on real OpenEnv servers. Run it with OpenEnv's Python: it prints its port."""

import socket

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from pydantic import Field


class Guess(Action):
    number: int = Field(description="From 0 to 9.")


class Move(Action):
    number: int
    loudly: bool


class Hint(Observation):
    text: str


class Guessing(Environment):
    state = State()

    def reset(self, seed=None, secret=None):
        self.secret = seed % 10 if secret is None else secret
        return Hint(text=f"Guess. The seed is {seed}.", metadata={"secret": f"It is {self.secret}."})

    def step(self, action):
        if action.number > 9:
            raise ValueError("That is over 9.")
        right = action.number == self.secret
        return Hint(text="Right." if right else "Wrong.", reward=1.0 if right else -0.25, done=right)


class Adding(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("adding")

        @tools.tool
        def add(a: int, b: int) -> int:
            """Add two numbers."""
            return a + b

        super().__init__(tools)

    def reset(self, **kwargs):
        return Observation()

    async def step_async(self, action, **kwargs):
        observation = await super().step_async(action, **kwargs)
        observation.reward = 0.5 if isinstance(action, CallToolAction) and not observation.error else None
        return observation

    def _step_impl(self, action, **kwargs):
        raise ValueError(action)


app = FastAPI()
app.mount("/guess", create_fastapi_app(Guessing, Guess, Hint))  # One session at a time, as by default.
app.mount("/move", create_fastapi_app(Guessing, Move, Hint))
app.mount("/mcp", create_fastapi_app(Adding, CallToolAction, CallToolObservation, max_concurrent_envs=4))
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="critical", ws_ping_interval=0.5, ws_ping_timeout=1.5)).run([listener])
