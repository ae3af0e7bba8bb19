"""GRPO on the default task at a rate of 5e-6: float32, bfloat16, and bfloat16 rounded to the nearest value.

It writes `rounding_curves.json` after each run, and draws the chart of docs/precision.md. `--draw` only does that.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import statistics
from pathlib import Path
from typing import Any
from unittest import mock

from workloads import SMALL

import rlkit

RESULTS = Path(__file__).with_suffix(".json")
STEPS = {"float32": 30, "bfloat16": 100, "bfloat16, nearest": 100}


def train(kind: str, seed: int) -> dict[str, Any]:
    nearest = mock.patch("rlkit.models.weights.view.round_to_bfloat16", lambda weight, _: weight.detach().bfloat16())
    with nearest if kind.endswith("nearest") else contextlib.nullcontext():
        policy = rlkit.Policy.from_pretrained(SMALL, device="cpu", dtype=kind.partition(",")[0])
        task, engine = rlkit.envs.BUILT_IN["arithmetic"], rlkit.LocalEngine(policy)
        collector = rlkit.Collector(task(seed=seed), engine, max_completion_length=20, seed=seed)
        advantage, learner, rewards = rlkit.GroupAdvantage(), rlkit.Learner(rlkit.GRPOLoss(policy), 5e-6), []
        for _ in range(STEPS[kind]):
            learner.step(advantage(batch := next(collector)))
            rewards.append(round(float(batch["reward"].mean()), 3))
        metrics, _ = rlkit.Evaluator(task("test"), engine, max_completion_length=20, seed=seed)()
    return {"rewards": rewards, "held out": metrics["reward"], "prompts": metrics["prompts"]}


def steps_to_half(rewards: list[float]) -> int | None:
    """Until three steps in a row average 0.5."""
    return next((end for end in range(3, len(rewards) + 1) if statistics.fmean(rewards[end - 3 : end]) >= 0.5), None)


def draw(results: dict[str, list[dict[str, Any]]]) -> None:
    from matplotlib import pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    for (kind, runs), colour in zip(results.items(), ("black", "C0", "C1"), strict=False):
        print(kind, [steps_to_half(run["rewards"]) for run in runs], [run["held out"] for run in runs])
        steps = list(zip(*(run["rewards"] for run in runs), strict=True))
        numbers = range(1, len(steps) + 1)
        axes.fill_between(numbers, list(map(min, steps)), list(map(max, steps)), color=colour, alpha=0.15, linewidth=0)
        axes.plot(numbers, list(map(statistics.fmean, steps)), color=colour, linewidth=1.2, label=kind)
    axes.set(xlabel="step", ylabel="share of samples that are right", xlim=0, ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(Path(__file__).parents[1] / "docs" / "images" / "rounding.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draw", action="store_true")
    if not parser.parse_args().draw:
        rlkit.tune_process()
        results: dict[str, list[dict[str, Any]]] = {kind: [] for kind in STEPS}
        for seed in range(3):
            for kind, runs in results.items():
                runs.append(train(kind, seed))
                RESULTS.write_text(json.dumps(results) + "\n")
    draw(json.loads(RESULTS.read_text()))


if __name__ == "__main__":
    main()
