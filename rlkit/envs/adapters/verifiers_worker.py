"""Plays a verifiers taskset for ``verifiers.py``. It is a script for another Python, and imports nothing of rlkit.

It reads and writes one JSON object a line. The first line in is the settings, and the first out the tasks. Then each
line in starts or cancels an episode, and each line out is an episode's rewards or its error. It ends with its input.
"""

from __future__ import annotations

import asyncio
import dataclasses
import json
import os
import shutil
import sys
import traceback
import uuid
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any, TextIO

NO_CLOUD = "no-cloud://give-this-client-a-base_url"
"""In the place of verifiers' default URL, so that a client which names none can reach nothing."""


def load(settings: dict[str, Any]) -> Any:
    """The env, with every seat on this machine."""
    from verifiers.v1.configs.agent import agent_config_fields
    from verifiers.v1.configs.client import BaseClientConfig
    from verifiers.v1.runtimes import runtime_is_local
    from verifiers.v1.utils import loaders

    block = settings["config"]
    for name, seat in agent_config_fields(loaders.resolve_env_config(json.loads(json.dumps(block)))).items():
        given = block.setdefault(name, {})
        if not runtime_is_local(seat.runtime):
            given.setdefault("runtime", {"type": "subprocess"})
        if seat.harness is None and loaders.default_harness_id(block["taskset"]["id"]) == "bash":
            given["harness"] = {"id": "null"}
    config = loaders.resolve_env_config(block)
    for place, value in walk(config, "env"):
        if isinstance(value, BaseClientConfig) and value.base_url == NO_CLOUD:
            raise ValueError(f"{place} would call verifiers' cloud. Give it a base_url of your own.")
        if place.endswith(".runtime") and hasattr(value, "type") and not runtime_is_local(value):
            raise ValueError(f"{place} is {value.type}, a cloud's. Choose subprocess, or a local container.")
    for name, harness in config.agent_harnesses().items():
        seat = getattr(config, name)
        if seat.model and not seat.client:
            raise ValueError(f"env.{name} names the model {seat.model}, and needs a client with its base_url.")
        runs_code = loaders.harness_class(harness.id).EXECUTES_CODE and seat.runtime.type == "subprocess"
        if runs_code and not settings["allow_code"]:
            raise ValueError(
                f"The harness {harness.id} runs the model's commands outside any sandbox. Choose a container as "
                f"{name}.runtime, or pass allow_code=True on a machine that you can afford to lose."
            )
    if not shutil.which("uv"):  # verifiers would download an installer, and run it.
        raise ValueError(f"verifiers runs its harnesses with uv. Run: {sys.executable} -m pip install uv")
    env = loaders.load_environment(config)
    own_setup = env.setup

    async def setup(agents: Any) -> None:
        """A seat's model name gives rlkit its role, and says whether it is trained."""
        await own_setup(agents)
        seats = agent_config_fields(config)
        for name, seat in seats.items():
            agent = getattr(agents, name)
            if seat.client:
                agent.trainable = False
            elif len(seats) > 1:
                agent.ctx = dataclasses.replace(
                    agent.ctx, model=f"policy:{name}" + ":untrained" * (not agent.trainable)
                )

    env.setup = setup
    return env


def walk(value: Any, place: str) -> Iterator[tuple[str, Any]]:
    """Every value in a config, with its dotted name."""
    yield place, value
    if isinstance(value, list):
        value = dict(enumerate(value))
    if isinstance(value, dict) or hasattr(value, "model_fields_set"):
        for key, inner in dict(value).items():
            yield from walk(inner, f"{place}.{key}")


async def play(env: Any, task: Any, order: dict[str, Any]) -> dict[str, dict[str, float]]:
    """The weighted rewards of each trained seat, by name. A seat that ran several times has their means."""
    from verifiers.v1.clients import ModelContext
    from verifiers.v1.configs.client import EvalClientConfig

    variable = f"RLKIT_API_KEY_{order['id']}"  # verifiers hides names with API_KEY from the programs that it runs.
    os.environ[variable] = order["api_key"]
    try:
        client = EvalClientConfig(base_url=order["base_url"], api_key_var=variable)
        episode = await env.run_episode(task, ModelContext("policy", client))
    finally:
        del os.environ[variable]
    if not env.complete(episode):
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        raise RuntimeError("\n".join(error.traceback or error.message for error in errors) or "It timed out.")
    seats: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for trace in episode.traces:
        if trace.agent.trainable:
            rewards = seats[trace.agent.name if len(env.config.agent_harnesses()) > 1 else ""]
            for name, reward in trace.rewards.items():
                if reward is not None:
                    rewards[name].append(reward.value)
    return {seat: {name: fmean(values) for name, values in rewards.items()} for seat, rewards in seats.items()}


async def main(orders: TextIO, answers: TextIO) -> None:
    def send(**message: Any) -> None:
        print(json.dumps(message), file=answers, flush=True)

    async def answer(order: dict[str, Any]) -> None:
        try:
            send(id=order["id"], result=await play(env, tasks[order["index"]], order))
        except Exception:
            send(id=order["id"], error=traceback.format_exc())
        finally:
            del running[order["id"]]

    settings = json.loads(orders.readline())
    try:
        env = load(settings)
        tasks = list(env.taskset if env.taskset.bounded else env.taskset.take(settings["size"]))
    except Exception as error:
        return send(id=0, error=f"{type(error).__name__}: {error}")
    send(id=0, result=[{"prompt": task.data.prompt_text or None, "task_key": task.key} for task in tasks])
    running: dict[int, asyncio.Task[None]] = {}
    line = await asyncio.to_thread(orders.readline)  # No tool server starts until an episode is played.
    if not line:
        return
    async with env.serving():
        env._interception = None  # The shared one would keep a client for every episode's key. Each now has its own.
        while line:
            order = json.loads(line)
            if "index" in order:
                running[order["id"]] = asyncio.create_task(answer(order))
            elif order["id"] in running:
                running[order["id"]].cancel()
            line = await asyncio.to_thread(orders.readline)
        for task in running.values():
            task.cancel()
        await asyncio.gather(*running.values(), return_exceptions=True)


if __name__ == "__main__":
    os.environ.pop("PRIME_API_KEY", None)
    os.environ.update(PRIME_INFERENCE_URL=NO_CLOUD, VF_RUN_ID=uuid.uuid4().hex)
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = f"{os.environ.get('no_proxy', '')},127.0.0.1,localhost".strip(",")
    # What a taskset prints or reads must not mix with the messages.
    streams = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    asyncio.run(main(*streams))
