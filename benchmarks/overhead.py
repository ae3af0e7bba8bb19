"""Times all that is not the model, at growing numbers of rows a step: collector, transforms, buffer and logging."""

from __future__ import annotations

import itertools
import resource
import statistics
import tempfile
import time
from typing import Any

import torch
import transformers
import workloads

import rlkit
from rlkit.engines import Engine, Generation, Request

TOKENS = 128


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
        starts = [100 + request.seed % 40000 for request in waiting]
        answers = [Generation(list(range(i, i + TOKENS)), [-1.0] * TOKENS, [0] * TOKENS, "length") for i in starts]
        return list(zip(waiting, answers, strict=True))


class Talk:
    """Three turns."""

    async def reset(self, task: rlkit.Task) -> Any:
        self.turns = 0
        return task.prompt

    async def step(self, message: Any) -> rlkit.Step:
        self.turns += 1
        return rlkit.Step("Go on. " * 10, done=self.turns == 3)


def seconds_per_step(policy: rlkit.Policy, rows: int, kind: str) -> float:
    texts = [f"Question {i}: " + "some words " * 30 for i in range(5000)]
    prompts = texts if kind == "text" else [[{"role": "user", "content": text}] for text in texts]
    data = [{"prompt": prompt, "answer": str(i)} for i, prompt in enumerate(prompts)]
    tasks = rlkit.Tasks(data, [workloads.spread_reward], env=Talk if kind == "three turns" else None)
    collector = rlkit.Collector(tasks, InstantEngine(policy), rows // 8, max_completion_length=3 * TOKENS)
    advantage, buffer, times = rlkit.GroupAdvantage(), rlkit.ReplayBuffer(2 * rows), []
    with tempfile.TemporaryDirectory() as folder, rlkit.Run(folder, max_steps=6) as run:
        for batch in run.steps(policy, collector):
            buffer.extend(advantage(batch))
            buffer.sample(rows // 8)
            times.append(time.perf_counter())
    return statistics.median(b - a for a, b in itertools.pairwise(times))


if __name__ == "__main__":
    tokenizer = transformers.AutoTokenizer.from_pretrained(workloads.SMALL)
    policy = rlkit.Policy(workloads.load_model("tiny", torch.float32, "cpu"), tokenizer)
    for rows, kind in ((408, "text"), (4096, "text"), (4096, "messages"), (1024, "three turns")):
        seconds = seconds_per_step(policy, rows, kind)
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{rows} rows, {kind}: {seconds:.2f} s a step, peak {memory:.2f} GB")
