"""Everything around a training loop: its folder, its metrics, its evaluations."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any, Self

from tensordict import TensorDict

from rlkit.training import console
from rlkit.training.evaluation import Evaluate
from rlkit.training.folder import RunFolder
from rlkit.training.metrics import batch_metrics
from rlkit.training.samples import episode_records, sample_rows


class Run:
    """Wraps the loop that a recipe writes out.

    ::

        with Run("runs/sums", max_steps=100) as run:
            for batch in run.steps(policy, collector, learner=learner):
                run.log(learner.step(advantage(batch)))

    Args:
        output_dir: By default, a fresh folder under ``runs/``.
        max_steps: A step is one batch, with all its updates.
        eval_steps: Also evaluate this often, beside before the first step and after the last.
        merge_lora: Export a whole model in the place of an adapter.
        recipe: The name of what is run.
        config: The resolved config, as YAML.
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str] | None = None,
        max_steps: int = 100,
        *,
        eval_steps: int | None = None,
        merge_lora: bool = False,
        recipe: str = "run",
        config: str = "",
    ) -> None:
        self.folder = RunFolder(output_dir, recipe, config)
        self.max_steps, self.eval_steps, self.merge_lora = max_steps, eval_steps, merge_lora
        self.step = self.num_tokens = 0
        self._logged: dict[str, float] = {}
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._exits.__exit__(*error)

    def log(self, metrics: Mapping[str, float]) -> None:
        """Add to the metrics of the step in hand."""
        self._logged |= metrics

    def steps(self, model: Any, collector: Any, evaluate: Evaluate | None = None, **parts: Any) -> Iterator[TensorDict]:
        """Yield the collector's batches up to ``max_steps``, log each step, and export the model to ``final/``.

        Args:
            model: What is trained: a ``Policy``, or another model with ``save_pretrained``, ``tokenizer``,
                ``device`` and ``dtype``.
            collector: An iterator of batches. It is closed with the run.
            evaluate: An ``Evaluator``, or a function like it.
            parts: All else that has a ``state_dict`` and a ``load_state_dict``: the learner, a buffer.
        """
        if hasattr(collector, "close"):
            self._exits.callback(collector.close)
        if hasattr(collector, "trainer_state"):
            collector.trainer_state.max_steps = self.max_steps
        dtype = str(model.dtype).removeprefix("torch.")
        console.say(f"Training on {model.device} in {dtype}, with float32 weights. Writing to {self.folder.path}")
        if evaluate is not None:
            self.evaluate(evaluate)
        with console.progress_bar(self.step, self.max_steps) as bar:
            while self.step < self.max_steps:
                started = time.perf_counter()
                batch = next(collector)
                collected = time.perf_counter()
                # Before the loop's body, which may reshape the rewards in place.
                self._logged = batch_metrics(batch) | getattr(collector, "metrics", {})
                episodes = episode_records(sample_rows(batch), model.tokenizer) if "reward" in self._logged else []
                sampled = int(batch["tokens", "sampled"].sum())
                self.num_tokens += int(batch["length"].sum())
                yield batch
                ended = time.perf_counter()
                self.step += 1
                metrics = self._logged | {
                    "step": self.step,
                    "num_tokens": self.num_tokens,
                    "step_time": ended - started,
                    "time/collect": collected - started,
                    "time/update": ended - collected,
                    "tokens_per_second": sampled / (ended - started),
                }
                self.folder.append("rollouts.jsonl", ({"step": self.step} | episode for episode in episodes))
                self.folder.append("metrics.jsonl", [{"step": self.step} | metrics])
                console.show_step(bar, metrics, episodes)
                due = self.step == self.max_steps or (self.eval_steps and self.step % self.eval_steps == 0)
                if evaluate is not None and due:
                    self.evaluate(evaluate)
        model.save_pretrained(self.folder.path / "final", merge=self.merge_lora)
        console.say(f"The model is in {self.folder.path / 'final'}")

    def evaluate(self, evaluate: Evaluate) -> dict[str, float]:
        """Add a line to ``eval.jsonl``, and keep the completions under ``eval/``."""
        metrics, batch = evaluate()
        if batch is not None:
            self.folder.append(f"eval/step-{self.step}.jsonl", episode_records(batch))
        self.folder.append("eval.jsonl", [{"step": self.step} | metrics])
        console.show_evaluation(self.step, metrics)
        return metrics
