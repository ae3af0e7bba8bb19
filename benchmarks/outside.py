"""All of a step that is not the model: collector, transforms, buffer and logging."""

from __future__ import annotations

import itertools
import tempfile
import time
from typing import Any

import torch
import workloads

import rlkit
from rlkit.engines import Engine, Generation, Request


class InstantEngine(Engine):
    """Answers at once, so that the time left is rlkit's own."""

    def __init__(self, policy: rlkit.Policy) -> None:
        super().__init__(policy)
        self.waiting: list[Request] = []

    def abort(self, request: Request) -> None:
        self.waiting.remove(request)

    def _add(self, request: Request) -> None:
        self.waiting.append(request)

    def _load_weights(self) -> None:
        pass

    def _step(self) -> Any:
        waiting, self.waiting = self.waiting, []
        starts = {request: 100 + request.seed % 40000 for request in waiting}
        drawn = {request: list(range(i, i + request.max_tokens)) for request, i in starts.items()}
        return [(x, Generation(ids, [-1.0] * len(ids), [0] * len(ids), "length")) for x, ids in drawn.items()]


class Talk:
    def __init__(self, turns: int) -> None:
        self.turns = turns

    async def reset(self, task: rlkit.Task) -> Any:
        return task.prompt

    async def step(self, message: Any) -> rlkit.Step:
        self.turns -= 1
        return rlkit.Step("Go on. " * 10, done=not self.turns)


def run(case: Any) -> dict[str, Any]:
    work, policy = case.work, rlkit.Policy(workloads.load_model(case.work.model, torch.float32, "cpu"), case.processor)
    rows = [{"prompt": [{"role": "user", "content": problem["question"]}], **problem} for problem in case.problems]
    tasks = rlkit.Tasks(rows, [workloads.spread_reward], env=(lambda: Talk(work.turns)) if work.turns > 1 else None)
    lengths = {"max_completion_length": work.turns * work.tokens, "max_turn_length": work.tokens}
    collector = rlkit.Collector(tasks, InstantEngine(policy), work.prompts, num_generations=work.generations, **lengths)
    advantage, buffer = rlkit.GroupAdvantage(), rlkit.ReplayBuffer(2 * work.prompts * work.generations)
    with tempfile.TemporaryDirectory() as folder, rlkit.Run(folder, max_steps=case.steps + 1, save_steps=0) as run:
        times = []
        for batch in run.steps(policy, collector):
            buffer.extend(advantage(batch))
            buffer.sample(work.prompts)
            times.append(time.perf_counter())
    return {"steps": [end - start for start, end in itertools.pairwise(times)]}
