"""Episodes a second, in step and async, with slow envs whose times have a long tail.

The clock runs from the first request to the end of the last update, so filling the buffer is paid for, and episodes
that are still open at the end do not count. Every mode meets the same delays.
"""

from __future__ import annotations

import asyncio
import functools
import itertools
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jsonargparse
import numpy as np

import rlkit


class SlowEnv:
    """Answers after a log-normal delay, with a random reward, so that every row has a gradient."""

    def __init__(self, median: float, sigma: float, resets: Counter[int]) -> None:
        self.median, self.sigma, self.resets = median, sigma, resets

    async def reset(self, task: rlkit.Task) -> Any:
        self.resets[task.id] += 1
        self.rng = np.random.default_rng([task.seed, self.resets[task.id]])
        return task.prompt

    async def step(self, message: Any) -> rlkit.Step:
        await asyncio.sleep(self.median * self.rng.lognormal(0, self.sigma))
        return rlkit.Step(reward=self.rng.random(), done=True)


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    max_staleness: Sequence[int] = (0, 4),
    steps: int = 16,
    median: float = 0.5,
    sigma: float = 1.0,
) -> None:
    """Print a row for each staleness.

    Args:
        model: A hub id or a folder.
        max_staleness: The modes; 0 is the plain Collector. The speed-up is against the first.
        steps: Each is 4 prompts with 4 episodes of at most 8 tokens, and one update.
        median: Of an env's delay, in seconds.
        sigma: Of the delay's logarithm.
    """
    rlkit.tune_process()
    policy = rlkit.Policy.from_pretrained(model)
    learner, advantage = rlkit.Learner(rlkit.GRPOLoss(policy), 1e-7), rlkit.GroupAdvantage()
    rows = [{"prompt": f"What is {a} + {a + 17}?"} for a in range(10, 80)]

    def measure(bound: int, steps: int, median: float) -> tuple[float, float]:
        tasks = rlkit.Tasks(rows, env=functools.partial(SlowEnv, median, sigma, Counter()))
        kind = functools.partial(rlkit.AsyncCollector, max_staleness=bound) if bound else rlkit.Collector
        episodes, stalest, started = 0, 0.0, time.perf_counter()
        with kind(tasks, rlkit.LocalEngine(policy), 4, num_generations=4, max_completion_length=8) as collector:
            for batch in itertools.islice(collector, steps):
                learner.step(advantage(batch))
                episodes += len(batch)
                stalest = max(stalest, collector.metrics.get("staleness/max", 0))
            return episodes / (time.perf_counter() - started), stalest

    measure(0, 1, 0.0)  # The first update allocates the optimiser's state.
    print("| max_staleness | episodes a second | speed-up | stalest row |\n| --- | --- | --- | --- |")
    rates = []
    for bound in max_staleness:
        rate, stalest = measure(bound, steps, median)
        rates.append(rate)
        print(f"| {bound} | {rate:.2f} | {rate / rates[0]:.2f} | {stalest:g} |", flush=True)


if __name__ == "__main__":
    jsonargparse.auto_cli(main)
