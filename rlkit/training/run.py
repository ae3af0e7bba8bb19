"""Everything around a training loop: its folder, metrics, evaluations and checkpoints."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import yaml
from tensordict import TensorDict

from rlkit.distributed import ranks
from rlkit.errors import InputError
from rlkit.pictures import Picture
from rlkit.process import tune_process
from rlkit.random_state import get_random_state, set_random_state
from rlkit.run_folder import RunFolder, json_lines
from rlkit.training import console, inputs
from rlkit.training.checks import check_context, check_disk, check_weights_saved
from rlkit.training.evaluation import Evaluate
from rlkit.training.exports import best_so_far, export, held_out_score
from rlkit.training.health import Health
from rlkit.training.loggers import Loggers, check_loggers
from rlkit.training.metrics import batch_metrics
from rlkit.training.records import EPISODES_WITH_CALLS, add_outcomes, episode_records, step_records
from rlkit.training.saver import Saver
from rlkit.training.signals import StopSignal
from rlkit.training.thumbnails import with_file_names, write_thumbnails


class Run:
    """Adds logging, evaluation, checkpoints and resuming to your training loop.

    ::

        with Run("runs/sums", max_steps=100) as run:
            for batch in run.steps(policy, collector, learner=learner):
                run.log(learner.step(advantage(batch)))

    Args:
        output_dir: By default, a fresh folder under ``runs/``.
        max_steps: A step is one batch, with all its updates.
        eval_steps: Evaluate every this many steps, as well as at the start and the end, and keep the best model.
        save_steps: Save a checkpoint this often, after the last step, and when stopped. 0 saves none.
        save_minutes: Also save when this long has passed without a checkpoint. The next checkpoint replaces that one.
        save_total_limit: How many of the last checkpoints to keep, in addition to the best.
        resume: Resume the run in ``output_dir``, if there is one.
        merge_lora: Export the merged model instead of the LoRA adapter.
        report_to: Trackers, as for ``Loggers``.
        recipe: The name of what is run.
        config: The resolved config, as YAML.
        fixed_inputs: A digest, by flag, of each input that resuming must find unchanged, as it must the base model.
        code_files: Files such as those of rewards. Resuming says if one has changed.
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str] | None = None,
        max_steps: int = 100,
        *,
        eval_steps: int | None = None,
        save_steps: int = 50,
        save_minutes: float = 10.0,
        save_total_limit: int = 2,
        resume: bool = False,
        merge_lora: bool = False,
        report_to: Sequence[Any] | str = (),
        recipe: str = "run",
        config: str = "",
        fixed_inputs: Mapping[str, str] | None = None,
        code_files: Sequence[str | os.PathLike[str]] = (),
    ) -> None:
        tune_process()
        if save_steps < 0 or save_minutes < 0 or save_total_limit < 1:
            raise InputError("save_steps and save_minutes must be 0 or more, and save_total_limit at least 1.")
        check_loggers(report_to)
        self.max_steps, self.eval_steps, self.merge_lora = max_steps, eval_steps, merge_lora
        self.save_steps, self.save_total_limit = save_steps, save_total_limit
        ranks.join()
        self.folder = RunFolder(ranks.on_first(lambda: RunFolder(output_dir, recipe).path), recipe)
        self._saver = Saver(self.folder, save_minutes, save_total_limit)
        self.checkpoints = self._saver.checkpoints
        self.step = self.num_tokens = 0
        self._model: Any = None
        self._evaluated, self._best = -1, (-math.inf, -1)
        self._logged: dict[str, float] = {}
        self._unwritten: dict[str, str] = {}
        self._step_time = 0.0
        self._config, self._settings, self._signal = config, yaml.safe_load(config) or {}, StopSignal()
        self._inputs = {"fixed": dict(fixed_inputs or {}), "code": inputs.code_digests(code_files)}
        with contextlib.ExitStack() as exits:
            exits.callback(self.folder.close)
            ranks.on_first(lambda: self.folder.claim(resume))
            self._saved = self._open(resume)
            self._resuming = self._saved is not None or (resume and (self.folder.path / "best").exists())
            if not self._resuming:
                self._begin()
            self._loggers = Loggers(report_to if ranks.first() else (), self.folder.path, self._settings)
            exits.callback(self._loggers.close)
            self._exits = exits.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._exits.__exit__(*error)

    def log(self, metrics: Mapping[str, float]) -> None:
        """Add to the metrics of the current step."""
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
        self._model, self._collector, self._evaluate = model, collector, evaluate
        self._parts = {name: part for name, part in parts.items() if part is not None}
        with console.forgiving_output():
            self._prepare()
            health = Health()
            with self._signal.listening(), console.progress_bar(self.step, self.max_steps) as bar:
                while True:
                    self._evaluate_and_save()
                    if self.step >= self.max_steps:
                        break
                    started = time.perf_counter()
                    with self._saving_on_error(self._position()), self._signal.droppable():
                        batch = next(collector)
                        collected = time.perf_counter()
                        # Before the loop's body, which may reshape the rewards in place.
                        self._logged = batch_metrics(batch) | getattr(collector, "metrics", {})
                        scored = "reward" in self._logged
                        episodes = step_records(batch, model.tokenizer) if scored else []
                    grouped = len(batch["group"].unique()) < len(batch["episode"].unique())
                    sampled = int(batch["tokens", "sampled"].sum())
                    self.num_tokens += int(batch["length"].sum())
                    yield batch
                    ended = time.perf_counter()
                    self.step, self._step_time = self.step + 1, ended - started
                    add_outcomes(episodes, batch)
                    metrics = self._logged | {
                        "step": self.step,
                        "num_tokens": self.num_tokens,
                        "step_time": ended - started,
                        "time/collect": collected - started,
                        "time/update": ended - collected,
                        "tokens_per_second": sampled / (ended - started),
                    }
                    with self._saving_on_error():
                        self._write_step(metrics, episodes)
                        console.show_step(bar, metrics, episodes)
                        health.check(metrics, grouped)
                export(model, self.folder, "final", self.merge_lora, self.step)
            console.say(f"The model is in {self.folder.path / 'final'}")

    def evaluate(self, evaluate: Evaluate, tokenizer: Any = None) -> dict[str, float]:
        """Add a line to ``eval.jsonl``, and keep the completions under ``eval/``.

        With a ``tokenizer``, by default that of the model in training, the first episodes are also kept as tokens.
        """
        metrics, batch = evaluate()
        logs: dict[str, str] = {}
        pictures: dict[str, Picture] = {}
        if batch is not None:
            records = episode_records(batch, tokenizer or getattr(self._model, "tokenizer", None))
            named = (with_file_names(x, pictures if i < EPISODES_WITH_CALLS else {}) for i, x in enumerate(records))
            logs[f"eval/step-{self.step}.jsonl"] = json_lines(named)
        self._append(logs | {"eval.jsonl": json_lines([{"step": self.step} | metrics])}, pictures)
        self._loggers.log(self.step, {f"eval/{name}": value for name, value in metrics.items()})
        console.show_evaluation(None if self._model is None else self.step, metrics)
        return metrics

    def _write_step(self, metrics: dict[str, float], episodes: list[dict[str, Any]]) -> None:
        """If this fails, the checkpoint holds the step's lines, and resuming writes them."""
        pictures: dict[str, Picture] = {}
        episodes = with_file_names(episodes, pictures)
        logs = {"rollouts.jsonl": episodes, "metrics.jsonl": [metrics]}
        self._unwritten = {name: json_lines({"step": self.step} | x for x in lines) for name, lines in logs.items()}
        self._append(self._unwritten, pictures)
        self._unwritten = {}
        self._loggers.log(self.step, metrics, episodes)

    def _append(self, logs: Mapping[str, str], pictures: Mapping[str, Picture] | None = None) -> None:
        def write() -> None:
            for name, text in logs.items():
                self.folder.append(name, text)
            write_thumbnails(self.folder, pictures or {})

        ranks.on_first(write)

    def _open(self, resume: bool) -> dict[str, Any] | None:
        """The state to go on from. Nothing in the folder has changed if this raises."""
        if not resume:
            return None
        if (saved := self._saver.load()) is None:
            if (self.folder.path / "final").exists():
                raise InputError(f"{self.folder.path} has no checkpoint. Start a new run with its final/ as --model.")
            console.say(f"{self.folder.path} has no checkpoint yet, so the run starts from its beginning.")
            return None
        self.step, self.num_tokens, self._evaluated, self._best = saved["progress"]
        if self.step > self.max_steps:
            raise InputError(f"--max_steps is {self.max_steps}, but the run is already at step {self.step}.")
        console.say(f"Going on from {self.checkpoints.folder(self.step)}")
        return saved

    def _begin(self, unwritten: Mapping[str, str] | None = None) -> None:
        logged = self.step - bool(unwritten)
        ranks.on_first(lambda: self.folder.begin(self._config, logged, self._evaluated, self._inputs))
        self._append(unwritten or {})

    def _prepare(self) -> None:
        """Check what can now be checked, and put the parts in their saved state."""
        model, collector = self._model, self._collector
        check_context(model, collector)
        if self.save_steps or self._saved is not None:
            check_weights_saved(model, self._parts.values())
        more = self.save_steps and self._saver.still_to_fit(bool(self.eval_steps))
        ranks.on_first(lambda: check_disk(self.folder.path, model, self._parts.values(), more, self.merge_lora))
        if hasattr(collector, "trainer_state"):
            collector.trainer_state.max_steps = self.max_steps
        self._inputs["fixed"] |= inputs.model_digests(model, as_loaded="model" in self._settings)
        saved, self._saved = self._saved, None
        if saved is not None:
            self._restore(saved)
        if self._resuming:  # Only now, so that a refused state leaves the folder as it was.
            self._inputs = ranks.on_first(lambda: inputs.compared(self.folder, self._settings, self._inputs))
            self._best = max(self._best, ranks.on_first(lambda: best_so_far(self.folder)))
            self._begin(saved and saved.get("unwritten"))
        else:
            ranks.on_first(lambda: self.folder.describe(self._inputs))
        self._saver.restart_clock()
        where = f"{ranks.count()} ranks ({model.device.type})" if ranks.joined() else model.device
        dtype = str(model.dtype).removeprefix("torch.")
        console.say(f"Training on {where} in {dtype}, with float32 weights. Writing to {self.folder.path}")

    def _restore(self, saved: dict[str, Any]) -> None:
        if (names := sorted(saved["parts"])) != sorted(self._parts):
            raise InputError(f"The checkpoint holds {names}, but this run has {sorted(self._parts)}.")
        if saved["collector"] is not None:
            self._collector.load_state_dict(saved["collector"])
        for name, part in self._parts.items():
            part.load_state_dict(saved["parts"][name])
        if saved.get("evaluator") and self._evaluate is not None and hasattr(self._evaluate, "load_state_dict"):
            self._evaluate.load_state_dict(saved["evaluator"])
        set_random_state(saved["random"][ranks.index() % len(saved["random"])])

    def _evaluate_and_save(self) -> None:
        def due(every: int | None) -> bool:
            return self.step == self.max_steps or bool(every and self.step % every == 0)

        best = False
        if self._evaluate is not None and self._evaluated < self.step and (not self.step or due(self.eval_steps)):
            with self._saving_on_error(self._position()):
                with self._signal.droppable():
                    score = held_out_score(self.evaluate(self._evaluate))
                # A resumed run meets its best again, if it stopped before that step's checkpoint.
                better = score > self._best[0] or (score, self.step) == self._best
                if best := bool(self.eval_steps and self.step and better):
                    export(self._model, self.folder, "best", self.merge_lora, self.step, score)
                    self._best = score, self.step
            self._evaluated = self.step
        if best or (due(self.save_steps) and self.checkpoints.latest != self.step):
            self._save(self._position())
        elif self.checkpoints.latest != self.step and self._saver.time_is_up(self._step_time):
            self._save(self._position(), by_time=True)

    @contextlib.contextmanager
    def _saving_on_error(self, position: dict[str, Any] | None = None) -> Iterator[None]:
        """Work that changes no weights, so if it is cut short, the last step is saved. It may move ``position``."""
        try:
            yield
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt | SystemExit) or ranks.met_by_all(error):  # Ranks save together.
                ranks.on_first(self.folder.check_present)
                if self.checkpoints.latest != self.step:
                    self._save(position or self._position())
                if self.checkpoints.latest is not None:
                    console.say(f"Step {self.checkpoints.latest} is saved. To go on: {self.folder.resume_command}")
            raise

    def _position(self) -> dict[str, Any]:
        """The part of the state that collecting moves."""
        stateful = self.save_steps and hasattr(self._collector, "state_dict")
        return {"collector": self._collector.state_dict() if stateful else None, "random": get_random_state()}

    def _save(self, position: dict[str, Any], by_time: bool = False) -> None:
        if not (self.save_steps and self.step):
            return
        state = {
            "progress": (self.step, self.num_tokens, self._evaluated, self._best),
            "collector": position["collector"],
            "random": ranks.gather(position["random"]),
            "parts": {name: part.state_dict() for name, part in self._parts.items()},
            "evaluator": getattr(self._evaluate, "state_dict", dict)(),
            "unwritten": self._unwritten,
        }
        self._saver.save(self.step, state, self._best[1], by_time)
