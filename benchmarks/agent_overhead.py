"""Seconds for a GRPO step on a task of ten tool calls, as a ToolEnv and as an agent.

A few supervised steps first teach the model to keep calling the tool. The timed steps have random rewards, so that
every row has a gradient, and a learning rate too small to change what it samples. The sides take turns.
"""

from __future__ import annotations

import functools
import itertools
import json
import random
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

import jsonargparse
import openai

import rlkit

TURNS = 10


def follow(page: int) -> int:
    """Give the number of the next page."""
    return random.randint(100, 999)


ENV = rlkit.ToolEnv([follow])


def sdk_loop(client: openai.OpenAI, task: rlkit.Task, model: str) -> None:
    messages: Any = task.prompt
    for _ in range(TURNS):
        message = client.chat.completions.create(model=model, messages=messages, tools=ENV.tools).choices[0].message
        if not message.tool_calls:
            return
        messages.append(message)
        for call in message.tool_calls:
            page = follow(json.loads(call.function.arguments).get("page"))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(page)})


def new_client(task: rlkit.Task, endpoint: Any) -> None:
    sdk_loop(openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key), task, endpoint.model)


def shared_client(client: openai.OpenAI, task: rlkit.Task, endpoint: Any) -> None:
    sdk_loop(client.with_options(base_url=endpoint.base_url, api_key=endpoint.api_key), task, endpoint.model)


def in_process(task: rlkit.Task, endpoint: Any) -> None:
    messages: Any = task.prompt
    for _ in range(TURNS):
        messages.append(message := endpoint.chat(messages, ENV.tools))
        if "tool_calls" not in message:
            return
        for call in message["tool_calls"]:
            page = follow(call["function"]["arguments"].get("page"))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(page)})


def prompt(page: int) -> list[dict[str, Any]]:
    return [{"role": "user", "content": f"Follow the pages from {page}."}]


def demonstration(page: int) -> dict[str, Any]:
    messages = prompt(page)
    for _ in range(TURNS):
        call = {"type": "function", "function": {"name": "follow", "arguments": {"page": page}}}
        page = follow(page)
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(page)}]
    return {"messages": messages[:-1], "tools": ENV.tools}


def luck(completions: Sequence[Any]) -> list[float]:
    return [random.random() for _ in completions]


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", prompts: int = 4, steps: int = 3) -> None:
    """Print a row for each side, with the median of its steps.

    Args:
        model: A hub id or a folder.
        prompts: Groups of 8 episodes in a step.
        steps: For each side.
    """
    rlkit.tune_process()
    random.seed(0)
    policy = rlkit.Policy.from_pretrained(model)
    solved = rlkit.Conversations([demonstration(page) for page in range(100, 124)])
    teacher = rlkit.Learner(rlkit.SFTLoss(policy), learning_rate=2e-4)
    for batch in itertools.islice(rlkit.ConversationCollector(solved, policy.tokenizer, prompts_per_step=2), 12):
        teacher.step(batch)
    del teacher

    sides: dict[str, dict[str, Any]] = {
        "ToolEnv": {"env": ENV},
        "OpenAI SDK, a new client for each episode": {"agent": new_client},
        "OpenAI SDK, one client": {"agent": functools.partial(shared_client, openai.OpenAI(api_key="none"))},
        "endpoint.chat": {"agent": in_process},
    }
    rows, engine = [{"prompt": prompt(page)} for page in range(500, 600)], rlkit.LocalEngine(policy)
    limits = {"max_turns": TURNS, "max_turn_length": 48, "max_completion_length": 48 * TURNS}
    collectors = {
        name: rlkit.Collector(rlkit.Tasks(rows, luck, **side), engine, prompts, **limits)
        for name, side in sides.items()
    }
    learner, advantage = rlkit.Learner(rlkit.GRPOLoss(policy), learning_rate=1e-12), rlkit.GroupAdvantage()
    learner.step(advantage(next(rlkit.Collector(rlkit.Tasks(rows, luck, env=ENV), engine, 1, max_turns=2))))
    figures: dict[str, list[tuple[float, ...]]] = {name: [] for name in sides}
    for _, (name, collector) in itertools.product(range(steps), collectors.items()):
        wall, cpu = time.perf_counter(), time.process_time()
        learner.step(advantage(batch := next(collector)))
        turns = batch["tokens", "turn"].amax(1).float().mean()
        work = len(batch) / (8 * prompts), float(turns), int(batch["tokens", "sampled"].sum())
        figures[name].append((time.perf_counter() - wall, time.process_time() - cpu, *work))
        print(name, *(f"{x:.1f}" for x in figures[name][-1]), file=sys.stderr)

    print("| side | s | ratio | CPU s | rows an episode | turns | sampled tokens |\n" + "| --- " * 7 + "|")
    medians = {name: [statistics.median(x) for x in zip(*runs, strict=True)] for name, runs in figures.items()}
    for name, (wall, cpu, per_episode, turns, tokens) in medians.items():
        ratio = wall / medians["ToolEnv"][0]
        print(f"| {name} | {wall:.1f} | {ratio:.2f} | {cpu:.1f} | {per_episode:.2f} | {turns:.1f} | {tokens:.0f} |")


if __name__ == "__main__":
    jsonargparse.auto_cli(main)
