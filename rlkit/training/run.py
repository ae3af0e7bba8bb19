"""Everything around a training loop: its folder, metrics, evaluations and checkpoints."""

from __future__ import annotations

import contextlib
import gc
import logging
import math
import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import yaml
from safetensors import SafetensorError
from tensordict import TensorDict

from rlkit import ranks
from rlkit.atomic import partial_folder, put_in_place
from rlkit.errors import InputError
from rlkit.models import sharding
from rlkit.random_state import get_random_state, set_random_state
from rlkit.run_folder import RunFolder
from rlkit.training import console
from rlkit.training.checkpoints import Checkpoints
from rlkit.training.checks import check_context, check_disk, check_weights_saved
from rlkit.training.evaluation import Evaluate
from rlkit.training.health import Health
from rlkit.training.loggers import Loggers, check_loggers
from rlkit.training.metrics import batch_metrics
from rlkit.training.records import episode_records, rows_to_show
from rlkit.training.signals import StopSignal

logger = logging.getLogger(__name__)


class Run:
    """Wraps the loop that a recipe writes out.

    ::

        with Run("runs/sums", max_steps=100) as run:
            for batch in run.steps(policy, collector, learner=learner):
                run.log(learner.step(advantage(batch)))

    Args:
        output_dir: By default, a fresh folder under ``runs/``.
        max_steps: A step is one batch, with all its updates.
        eval_steps: Also evaluate this often, beside before the first step and after the last, and keep the best model.
        save_steps: Save a checkpoint this often, after the last step, and when stopped. 0 saves none.
        save_total_limit: How many of the last checkpoints to keep, beside the best.
        resume: Go on with the run in ``output_dir``, if there is one.
        merge_lora: Export a whole model in the place of an adapter.
        report_to: Trackers, as for ``Loggers``.
        recipe: The name of what is run.
        config: The resolved config, as YAML.
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str] | None = None,
        max_steps: int = 100,
        *,
        eval_steps: int | None = None,
        save_steps: int = 50,
        save_total_limit: int = 2,
        resume: bool = False,
        merge_lora: bool = False,
        report_to: Sequence[Any] | str = (),
        recipe: str = "run",
        config: str = "",
    ) -> None:
        if save_steps < 0 or save_total_limit < 1:
            raise InputError("save_steps must be 0 or more, and save_total_limit at least 1.")
        check_loggers(report_to)
        self.max_steps, self.eval_steps, self.merge_lora = max_steps, eval_steps, merge_lora
        self.save_steps, self.save_total_limit = save_steps, save_total_limit
        ranks.join()
        self.folder = RunFolder(ranks.on_first(lambda: RunFolder(output_dir, recipe).path), recipe)
        self.checkpoints = Checkpoints(self.folder.path / "checkpoints")
        self.step = self.num_tokens = 0
        self._model: Any = None
        self._evaluated, self._best = -1, (-math.inf, -1)
        self._logged: dict[str, float] = {}
        self._config, self._signal = config, StopSignal()
        with contextlib.ExitStack() as exits:
            exits.callback(self.folder.close)
            ranks.on_first(lambda: self.folder.claim(resume))
            self._saved = self._open(resume)
            if self._saved is None:
                self._begin()
            self._loggers = Loggers(report_to if ranks.first() else (), self.folder.path, yaml.safe_load(config) or {})
            exits.callback(self._loggers.close)
            self._exits = exits.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._exits.__exit__(*error)

    def log(self, metrics: Mapping[str, float]) -> None:
        """Add to the metrics of the step in hand."""
        self._logged |= metrics

    def steps(self, model: Any, collector: Any, evaluate: Evaluate | None = None, **parts: Any) -> Iterator[TensorDict]:
        """Yield the collector's batches up to ``max_steps``; log and save the steps; export the model to ``final/``.

        Args:
            model: What is trained: a ``Policy``, or another model with ``save_pretrained``, ``tokenizer``,
                ``backbone``, ``device`` and ``dtype``.
            collector: An iterator of batches. Its ``state_dict`` is taken before each. It is closed with the run.
            evaluate: An ``Evaluator``, or a function like it.
            parts: All else that has a ``state_dict`` and a ``load_state_dict``: the learner, a buffer. They may
                change only in the loop's body. With checkpoints, one must be the model's learner, or the model.
        """
        if hasattr(collector, "close"):
            self._exits.callback(collector.close)
        self._model, self._collector = model, collector
        self._parts = {name: part for name, part in parts.items() if part is not None}
        self._prepare()
        # At Python's default pace, the garbage collector takes a third of what a large step spends outside the model.
        self._exits.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(50_000)
        health = Health()
        with self._signal.listening(), console.progress_bar(self.step, self.max_steps) as bar:
            while True:
                self._evaluate_and_save(evaluate)
                if self.step >= self.max_steps:
                    break
                started = time.perf_counter()
                with self._between_steps():
                    batch = next(collector)
                collected = time.perf_counter()
                # Before the loop's body, which may reshape the rewards in place.
                self._logged = batch_metrics(batch) | getattr(collector, "metrics", {})
                episodes = episode_records(rows_to_show(batch), model.tokenizer) if "reward" in self._logged else []
                grouped = len(batch["group"].unique()) < len(batch["episode"].unique())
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
                self._loggers.log(self.step, metrics, episodes)
                console.show_step(bar, metrics, episodes)
                health.check(metrics, grouped)
            self._export("final")
        console.say(f"The model is in {self.folder.path / 'final'}")

    def evaluate(self, evaluate: Evaluate) -> dict[str, float]:
        """Add a line to ``eval.jsonl``, and keep the completions under ``eval/``."""
        metrics, batch = evaluate()
        if batch is not None:
            self.folder.append(f"eval/step-{self.step}.jsonl", episode_records(batch))
        self.folder.append("eval.jsonl", [{"step": self.step} | metrics])
        self._loggers.log(self.step, {f"eval/{name}": value for name, value in metrics.items()})
        console.show_evaluation(None if self._model is None else self.step, metrics)
        return metrics

    def _open(self, resume: bool) -> dict[str, Any] | None:
        """The state to go on from. Nothing in the folder has changed if this raises."""
        if not resume:
            return None
        if (saved := self.checkpoints.load()) is None:
            if (self.folder.path / "final").exists():
                raise InputError(f"{self.folder.path} has no checkpoint. Start a new run with its final/ as --model.")
            console.say(f"{self.folder.path} has no checkpoint yet, so the run starts from its beginning.")
            return None
        self.step, self.num_tokens, self._evaluated, self._best = saved["progress"]
        if self.step > self.max_steps:
            raise InputError(f"--max_steps is {self.max_steps}, but the run is already at step {self.step}.")
        console.say(f"Going on from {self.checkpoints.folder(self.step)}")
        return saved

    def _begin(self) -> None:
        ranks.on_first(lambda: self.folder.begin(self._config, self.step, self._evaluated))

    def _prepare(self) -> None:
        """Check what can now be checked, and put the parts in their saved state."""
        model, collector = self._model, self._collector
        check_context(model, collector)
        if self.save_steps or self._saved is not None:
            check_weights_saved(model, self._parts.values())
        # A new checkpoint is whole before an old one goes.
        most = self.save_total_limit + bool(self.eval_steps) + 1
        more = self.save_steps and max(1, most - len(self.checkpoints.steps()))
        ranks.on_first(lambda: check_disk(self.folder.path, model, self._parts.values(), more, self.merge_lora))
        if hasattr(collector, "trainer_state"):
            collector.trainer_state.max_steps = self.max_steps
        saved, self._saved = self._saved, None
        if saved is not None:
            if (names := sorted(saved["parts"])) != sorted(self._parts):
                raise InputError(f"The checkpoint holds {names}, but this run has {sorted(self._parts)}.")
            if saved["collector"] is not None:
                collector.load_state_dict(saved["collector"])
            for name, part in self._parts.items():
                part.load_state_dict(saved["parts"][name])
            set_random_state(saved["random"][ranks.index() % len(saved["random"])])
            self._begin()  # Only now, so that a refused state leaves the folder as it was.
        where = f"{ranks.count()} ranks ({model.device.type})" if ranks.joined() else model.device
        dtype = str(model.dtype).removeprefix("torch.")
        console.say(f"Training on {where} in {dtype}, with float32 weights. Writing to {self.folder.path}")

    def _evaluate_and_save(self, evaluate: Evaluate | None) -> None:
        def due(every: int | None) -> bool:
            return self.step == self.max_steps or bool(every and self.step % every == 0)

        best = False
        if evaluate is not None and self._evaluated < self.step and (not self.step or due(self.eval_steps)):
            with self._between_steps():
                metrics = self.evaluate(evaluate)
            self._evaluated = self.step
            score = metrics.get("reward", -metrics.get("loss", math.nan))
            if best := bool(self.eval_steps and self.step and score > self._best[0]):
                self._best = score, self.step
                self._export("best")
        if best or (due(self.save_steps) and self.checkpoints.latest != self.step):
            self._save(self._position())

    @contextlib.contextmanager
    def _between_steps(self) -> Iterator[None]:
        """Collecting or evaluating. It changes no weights, so if it is cut short, the last step is saved."""
        position = self._position()
        try:
            with self._signal.droppable():
                yield
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt | SystemExit) or ranks.met_by_all(error):  # Ranks save together.
                if self.checkpoints.latest != self.step:
                    self._save(position)
                if self.checkpoints.latest is not None:
                    console.say(f"Step {self.checkpoints.latest} is saved. To go on: {self.folder.resume_command}")
            raise

    def _position(self) -> dict[str, Any]:
        """The part of the state that collecting moves."""
        stateful = self.save_steps and hasattr(self._collector, "state_dict")
        return {"collector": self._collector.state_dict() if stateful else None, "random": get_random_state()}

    def _save(self, position: dict[str, Any]) -> None:
        """A failure is reported and the run goes on: stopping would lose the steps that the next try may save."""
        if not (self.save_steps and self.step):
            return
        state = {
            "progress": (self.step, self.num_tokens, self._evaluated, self._best),
            "collector": position["collector"],
            "random": ranks.gather(position["random"]),
            "parts": {name: part.state_dict() for name, part in self._parts.items()},
        }
        try:
            ranks.on_first(self.folder.flush)
            self.checkpoints.save(self.step, state)
        except OSError as error:
            latest = self.checkpoints.latest
            left = "There is no earlier one." if latest is None else f"{self.checkpoints.folder(latest)} is intact."
            logger.warning("The checkpoint of step %d could not be saved: %s\n%s", self.step, error, left)
        else:
            self.checkpoints.prune(self.save_total_limit, also=[self._best[1]])

    def _export(self, name: str) -> None:
        def write() -> None:
            partial = partial_folder(self.folder.path / name)
            try:
                self._model.save_pretrained(partial, merge=self.merge_lora)
                put_in_place(partial, self.folder.path / name)
            except SafetensorError as error:
                raise OSError(error) from error
            finally:
                shutil.rmtree(partial, ignore_errors=True)

        with sharding.gathered(self._model, frozen=self.merge_lora), self.folder.writing(name):
            ranks.on_first(write)
