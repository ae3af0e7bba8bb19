"""Against a real OpenEnv server. ``.ci/envs`` makes its venv."""

import os
import re
import subprocess
import time
from pathlib import Path

import pytest
from sdk_agents import QUESTION, collect, prompts, qwen, trained_texts

from rlkit import RunError, Tasks
from rlkit.cli.config import TaskConfig
from rlkit.envs import OpenEnv

PYTHON = os.environ.get("OPENENV_PYTHON")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="needs OPENENV_PYTHON")]


@pytest.fixture(scope="module")
def url():
    environ = os.environ | {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off"}
    script = Path(__file__).parent / "foreign" / "openenv_server.py"
    with subprocess.Popen([PYTHON, script], stdout=subprocess.PIPE, env=environ) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def in_turn(*replies):
    return lambda prompt: replies[prompt.count("<|im_start|>assistant") - 1]


def test_episodes_queue_for_a_server_with_one_session_and_a_group_shares_its_seed(url):
    tasks, _ = TaskConfig(env="openenv", env_options={"url": f"{url}/guess"}).build_tasks()
    engine = qwen(lambda prompt: re.search(r"seed is \d*(\d)", prompt)[1])
    batch = collect(tasks, engine, prompts_per_step=2, num_generations=3)
    assert batch["reward"].tolist() == [1] * 6 and len(set(prompts(engine))) == 2
    assert "From 0 to 9." in prompts(engine)[0] and "It is" not in prompts(engine)[0]


def test_the_row_reaches_reset_and_the_model_reads_why_an_action_was_refused(url):
    engine = qwen(in_turn("seven", "12", "3", "7"))
    batch = collect(Tasks([{"secret": 7}], env=lambda: OpenEnv(f"{url}/guess", invalid_reward=-1)), engine)
    assert batch["reward"].tolist() == [-1 - 1 - 0.25 + 1] and batch["metrics", "env/invalid_actions"].tolist() == [2]
    assert re.search("valid integer.*over 9.*Wrong", prompts(engine)[-1], re.DOTALL)


def test_an_action_of_several_fields_is_a_tool_and_a_session_outlasts_a_slow_turn(url):
    def reply(prompt):
        time.sleep(3)  # Longer than the server waits for the answer to a ping.
        return '<tool_call>\n{"name": "act", "arguments": {"number": 7, "loudly": true}}\n</tool_call>'

    engine = qwen(reply)
    assert collect(Tasks([{"secret": 7}], env=lambda: OpenEnv(f"{url}/move")), engine)["reward"].tolist() == [1]
    assert '"loudly"' in prompts(engine)[0] and "metadata" not in prompts(engine)[0]


def test_an_mcp_envs_tools_are_the_models(url):
    engine = qwen()
    batch = collect(Tasks([{"prompt": QUESTION}], env=lambda: OpenEnv(f"{url}/mcp")), engine, num_generations=2)
    assert batch["reward"].tolist() == [0.5, 0.5] and trained_texts(batch)[1].endswith("It is 5.")
    assert "Add two numbers." in prompts(engine)[0]


def test_a_url_without_a_server_is_named(url):
    with pytest.raises(RunError, match=f"No OpenEnv server answers at {url}/none"):
        collect(Tasks([{}], env=lambda: OpenEnv(f"{url}/none")), qwen())
