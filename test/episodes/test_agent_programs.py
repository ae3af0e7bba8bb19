"""Agents as programs, through the SDK, and in each recipe and kind of collector."""

import json
import resource
import sys
import threading
import time

import psutil
import pytest
from scripted import ScriptedEngine
from tiny import tiny_policy

import rlkit
from rlkit.cli.main import main
from rlkit.data import ROLE_STRIDE
from rlkit.episodes import Command

PROGRAM = """
import json, os, sys, urllib.request

body = {"model": "policy:solver", "messages": [{"role": "user", "content": sys.stdin.read()}]}
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
request = urllib.request.Request(url, json.dumps(body).encode(), headers)
text = json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
print(42)
if answer := json.load(open(os.environ["RLKIT_TASK"]))["row"]["answer"]:
    json.dump({"solver": text == answer}, open(os.environ["RLKIT_REWARD"], "w"))
"""
HANGS = """
import subprocess, sys, time

children = [subprocess.Popen(["sleep", "60"], start_new_session=apart) for apart in (False, True)]
open(sys.argv[1], "w").write(" ".join(str(child.pid) for child in children))
time.sleep(60)
"""
AGENTS = """
import openai


def solve(task, endpoint):
    client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    rewards = {}
    for role in ("x", "o"):
        model = endpoint.as_role(role).model
        for messages in (task.prompt, [{"role": "user", "content": role}]):
            reply = client.chat.completions.create(model=model, messages=messages, max_tokens=3)
        rewards[role] = sum((reply.choices[0].message.content or "").encode()) % 7
    client.chat.completions.create(model="policy:judge:untrained", messages=task.prompt, max_tokens=1)
    return rewards
"""


def groups(agent, rows, **settings):
    engine = ScriptedEngine(tiny_policy(), lambda text: "ab" if "user\nsay ab<" in text else "no")
    evaluator = rlkit.Evaluator(rlkit.Tasks(rows, agent=agent), engine, **settings)
    try:
        return evaluator.runner.run(evaluator.tasks)
    finally:
        evaluator.runner.close()


def test_a_program_finds_the_endpoint_in_its_environment_and_its_output_is_no_reward():
    rows = [{"prompt": "say ab", "answer": answer} for answer in ("ab", "c", "")]
    done = groups(Command([sys.executable, "-I", "-c", PROGRAM]), rows)
    assert [group.rows[0]["rewards"] for group in done] == [{"solver": 1.0}, {"solver": 0.0}, {}]


def test_a_program_that_fails_says_why():
    (group,) = groups(Command([sys.executable, "-I", "-c", "raise KeyError('mine')"]), [{}])
    assert "KeyError: 'mine'" in group.failures["agent"][0]


@pytest.mark.slow
def test_a_program_that_hangs_is_killed_with_its_children(tmp_path):
    (group,) = groups(Command([sys.executable, "-I", "-c", HANGS, str(tmp_path / "pids")]), [{}], env_timeout=2)
    assert "in time" in group.failures["agent"][0]
    time.sleep(0.5)
    pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    assert len(pids) == 2
    assert all(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE for pid in pids if psutil.pid_exists(pid))


def test_the_server_runs_only_if_an_agent_needs_it_and_only_until_the_collector_closes():
    def listening():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}

    def agent(task, endpoint):
        endpoint.chat("go")
        return task.id and len(endpoint.base_url)

    before, engine = listening(), ScriptedEngine(tiny_policy(), lambda _: "ab")
    with rlkit.Collector(rlkit.Tasks([{}], agent=agent), engine, 1, num_generations=2) as collector:
        next(collector)
        assert not listening() - before
        next(collector)
        assert [address.ip for address in listening() - before] == ["127.0.0.1"]
    assert not listening() - before


@pytest.mark.slow
def test_a_thousand_blocking_agents_are_open_at_once_under_the_usual_limit_on_files():
    openai = pytest.importorskip("openai")
    everyone, limits = threading.Barrier(1000), resource.getrlimit(resource.RLIMIT_NOFILE)
    shared = openai.OpenAI(api_key="none", max_retries=0)

    def agent(task, endpoint):
        client = shared.with_options(base_url=endpoint.base_url, api_key=endpoint.api_key)
        everyone.wait(200)
        return len(client.chat.completions.create(model="any", messages=task.prompt, max_tokens=2).choices)

    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        tasks = rlkit.Tasks([{"prompt": "go"}], agent=agent)
        with rlkit.Collector(tasks, rlkit.LocalEngine(tiny_policy()), 125) as collector:
            assert next(collector)["reward"].tolist() == [1.0] * 1000
    finally:
        shared.close()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "grpo --aggregation sequence_mean --refills 1",
        "grpo --max_staleness 1",
        "grpo --ray_workers 1",
        "ppo",
        "expert-iteration --min_reward 0",
        "distill --teacher_model MODEL --entropy_coef 1",
        "eval",
    ],
)
def test_every_online_recipe_takes_an_agent_with_roles(words, model_folder, tmp_path):
    pytest.importorskip("ray" if "ray" in words else "openai")
    (tmp_path / "players.py").write_text(AGENTS)
    (data := tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    flags = f"--model MODEL --data {data} --agent {tmp_path}/players.py:solve --output_dir {tmp_path}/run"
    if words != "eval":
        flags += f" --max_steps 2 --prompts_per_step 2 --num_generations 3 --eval_data {data}"
    main(f"{words} {flags} --device cpu --dtype float32".replace("MODEL", str(model_folder)).split())

    def lines(name):
        return [json.loads(line) for line in (tmp_path / "run" / name).read_text().splitlines()]

    assert lines("eval.jsonl")
    for step in lines("metrics.jsonl") if words != "eval" else lines("eval.jsonl"):
        assert step["agent/failures"] == 0
        assert step["reward"] == pytest.approx((step["rewards/x/mean"] + step["rewards/o/mean"]) / 2)
        assert words == "eval" or step["grad_norm"] > 0


def test_a_replay_buffer_keeps_the_roles_of_a_group_together():
    def agent(task, endpoint):
        return {role: len(endpoint.as_role(role).chat("go")) for role in "xo"}

    engine = ScriptedEngine(tiny_policy(), lambda _: "ab")
    batch = next(rlkit.Collector(rlkit.Tasks([{}], agent=agent), engine, 2, num_generations=2))
    buffer = rlkit.ReplayBuffer(2)
    assert buffer.extend(batch).tolist() == [0, 1]
    buffer.update_priority([0, 1 + ROLE_STRIDE], [1.0, 0.0])
    for _ in range(8):
        assert set(buffer.sample(1)["group"].tolist()) == {0, ROLE_STRIDE}
