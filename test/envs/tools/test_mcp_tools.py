import os
import socket
import subprocess
import sys
import time

import cloudpickle
import pytest
from tiny_vision import noise

from rlkit import background
from rlkit.envs import MCPTools, ToolEnv
from rlkit.errors import InputError

pytest.importorskip("mcp")
pytestmark = pytest.mark.slow

SERVER = '''
import asyncio, os, sys
from mcp.server.mcpserver import Image, MCPServer

server = MCPServer("test")

@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b

@server.tool(structured_output=False)
def screenshot(png: str):
    return ["The screen:", Image(data=bytes.fromhex(png), format="png")]

@server.tool()
def pid() -> int:
    return os.getpid()

@server.tool()
async def misbehave(how: str) -> str:
    if how == "hang":
        await asyncio.sleep(1000)
    if how == "die":
        os._exit(1)
    return {"flood": "x" * 1_000_000}[how]

server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
'''


@pytest.fixture
def command(tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    return [sys.executable, str(tmp_path / "server.py")]


@pytest.fixture
def url(command):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([*command, str(port)]) as process:
        while process.poll() is None:
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}/mcp"
        process.kill()


def answer(env, name, **arguments):
    message = {"tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
    return background.run_async(env.step(message)).result(60).messages[0]["content"]


def assert_ended(pid):
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)


@pytest.mark.parametrize("transport", ["command", "url"])
def test_a_servers_tools_work_and_their_failures_are_error_messages(transport, request):
    with MCPTools(request.getfixturevalue(transport)) as tools:
        env = ToolEnv(tools)
        schema = env.tools[0]["function"]
        assert (schema["description"], schema["parameters"]["required"]) == ("Add two numbers.", ["a", "b"])
        assert answer(env, "add", a="x").startswith("Error: ")
        assert answer(env, "misbehave", how="raise").startswith("Error: ")
        assert "characters cut" in answer(env, "misbehave", how="flood")
        assert "no result within" in answer(ToolEnv(tools, timeout=0.3), "misbehave", how="hang")
        assert answer(env, "add", a=2, b=3) == "5"
        assert answer(env, "misbehave", how="die").startswith("Error: ")


def test_a_server_that_dies_is_started_again_and_ends_with_the_block(command):
    with MCPTools(command) as tools:
        env = ToolEnv(tools)
        first = answer(env, "pid")
        answer(env, "misbehave", how="die")
        second = answer(env, "pid")
        os.kill(int(second), 0)
    assert_ended(first)
    assert_ended(second)


def test_a_pickled_env_starts_its_own_server_which_ends_with_the_process(command):
    program = """
import pickle, sys
from rlkit import background
step = pickle.load(sys.stdin.buffer).step({"tool_calls": [{"function": {"name": "pid", "arguments": {}}}]})
print(background.run_async(step).result().messages[0]["content"])
"""
    with MCPTools(command) as tools:
        pickled = cloudpickle.dumps(ToolEnv(tools))
        assert_ended(subprocess.check_output([sys.executable, "-c", program], input=pickled, timeout=60))


def test_a_server_that_does_not_start_is_named_and_stopped(tmp_path):
    silent = f"import os, time; open({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid())); time.sleep(100)"
    for server in ([tmp_path / "absent"], [sys.executable, "-c", "pass"], [sys.executable, "-c", silent]):
        with pytest.raises(InputError, match="Could not list the tools of the MCP server"):
            MCPTools(server, connect_timeout=1)
    assert_ended((tmp_path / "pid").read_text())


def test_a_picture_in_a_result_reaches_the_model(command):
    with MCPTools(command) as tools:
        env, picture = ToolEnv(tools), noise(0)
        shown = answer(env, "screenshot", png=picture.data.hex())
        assert shown == [{"type": "text", "text": "The screen:"}, picture.part()]
        assert answer(env, "screenshot", png=picture.data[:99].hex()).startswith("Error: The result cannot be shown")
