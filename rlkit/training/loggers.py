"""Copies of a run's metrics and completions, for experiment trackers. ``docs/loggers.md`` describes each."""

from __future__ import annotations

import json
import logging
import math
import numbers
import os
import re
import secrets
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from rlkit.errors import InputError, import_extra

logger = logging.getLogger(__name__)

_PROJECT = "rlkit"
_TABLE_EVERY = 10
_MOST_FAILURES = 3
_COLUMNS = ["step", "group", "prompt", "completion", "reward", "rewards", "stop_reason"]

Rows = list[list[Any]]
"""A row of ``_COLUMNS`` for each episode."""


class Loggers:
    """Sends each step to every tracker. One that fails warns once, and never ends the run.

    Args:
        report_to: ``"tensorboard"``, ``"wandb"``, ``"trackio"``, ``"mlflow"``, or TorchRL loggers.
        folder: The run's folder. Opened again on the same folder, each tracker continues the same run.
        config: The run's settings.
    """

    def __init__(self, report_to: Sequence[Any], folder: Path, config: Mapping[str, Any]) -> None:
        check_loggers(report_to)
        self._trackers: dict[int, tuple[str, _Tracker]] = {}
        self._warned: set[int] = set()
        self._failures: dict[int, int] = {}
        config = json.loads(json.dumps(dict(config), default=str))
        for number, target in enumerate(dict.fromkeys(report_to)):
            name = target if isinstance(target, str) else type(target).__name__
            try:
                tracker = _TRACKERS[target](folder) if isinstance(target, str) else _TorchRL(target)
            except Exception as error:
                logger.warning("The %s logger did not start, and the run goes on without it: %r", name, error)
                continue
            self._trackers[number] = name, tracker
            self._attempt(number, tracker.log_config, config)

    def log(self, step: int, metrics: Mapping[str, Any], episodes: Sequence[Mapping[str, Any]] = ()) -> None:
        """Log the finite metrics and, at step 1 and every tenth, the episodes. A step may be logged several times."""
        scalars = {
            name: float(value)
            for name, value in metrics.items()
            if name != "step" and isinstance(value, numbers.Real) and math.isfinite(value)
        }
        due = self._trackers and (step == 1 or step % _TABLE_EVERY == 0)
        rows = [_row(step, episode) for episode in episodes] if due else []
        for number, (_, tracker) in self._trackers.items():
            # A dead server costs a time-out for each call, so a tracker that keeps failing is left alone.
            if self._failures[number] < _MOST_FAILURES:
                self._attempt(number, tracker.log, step, scalars, rows)

    def close(self) -> None:
        """Finish the named trackers. A TorchRL logger is only flushed: it belongs to the caller."""
        for number, (_, tracker) in self._trackers.items():
            self._attempt(number, tracker.close)
        self._trackers = {}

    def _attempt(self, number: int, call: Callable[..., None], *args: Any) -> None:
        try:
            call(*args)
            self._failures[number] = 0
        except Exception as error:
            self._failures[number] = self._failures.get(number, 0) + 1
            if number not in self._warned:
                self._warned.add(number)
                logger.warning(
                    "The %s logger failed: %r\nThe run goes on, and its folder has every metric. "
                    "After %d failures in a row this logger is dropped, with no further warning.",
                    self._trackers[number][0],
                    error,
                    _MOST_FAILURES,
                )


def check_loggers(report_to: Sequence[Any]) -> None:
    """Refuse an unknown name or a missing package, without starting anything."""
    if isinstance(report_to, str):
        raise InputError(f"report_to is a list. Write [{report_to!r}].")
    for target in report_to:
        if isinstance(target, str) and target in _TRACKERS:
            import_extra(target, target)
        elif not hasattr(target, "log_metrics"):
            raise InputError(
                f"--report_to takes {', '.join(_TRACKERS)}, or in Python a TorchRL logger; not {target!r}."
            )


class _Tracker(Protocol):
    def log_config(self, config: dict[str, Any]) -> None: ...
    def log(self, step: int, scalars: dict[str, float], rows: Rows) -> None: ...
    def close(self) -> None: ...


class _TorchRL:
    def __init__(self, torchrl_logger: Any) -> None:
        self.logger = torchrl_logger

    def log_config(self, config: dict[str, Any]) -> None:
        # TensorBoard's hyperparameters cannot be lists or dicts.
        self.logger.log_hparams({name: _text(x) if isinstance(x, list | dict) else x for name, x in config.items()})

    def log(self, step: int, scalars: dict[str, float], rows: Rows) -> None:
        self.logger.log_metrics(scalars, step=step)

    def close(self) -> None:
        self.logger.flush()


class _TensorBoard:
    """It has no tables, and renders text as Markdown: an indented block is shown as it was written."""

    def __init__(self, folder: Path) -> None:
        from torchrl.record.loggers import TensorboardLogger

        self.logger = TensorboardLogger("tensorboard", str(folder))

    def log_config(self, config: dict[str, Any]) -> None:
        self._add_text("config", json.dumps(config, indent=2), 0)  # log_hparams would start a second run.

    def log(self, step: int, scalars: dict[str, float], rows: Rows) -> None:
        self.logger.log_metrics(scalars, step=step)
        if rows:
            episodes = ("\n".join(f"{name}: {x}" for name, x in zip(_COLUMNS, row, strict=True)) for row in rows)
            self._add_text("completions", "\n\n".join(episodes), step)

    def close(self) -> None:
        self.logger.close()

    def _add_text(self, tag: str, text: str, step: int) -> None:
        self.logger.experiment.add_text(tag, textwrap.indent(text, "    "), step)


class _WandB:
    def __init__(self, folder: Path) -> None:
        from torchrl.record.loggers import WandbLogger

        project = os.environ.get("WANDB_PROJECT", _PROJECT)
        name = os.environ.get("WANDB_NAME", folder.name)
        self.logger = WandbLogger(name, save_dir=folder, id=_run_id(folder), project=project, log_env_packages=False)

    def log_config(self, config: dict[str, Any]) -> None:
        self.logger.log_hparams(config)

    def log(self, step: int, scalars: dict[str, float], rows: Rows) -> None:
        table = {"completions": import_extra("wandb", "wandb").Table(columns=_COLUMNS, data=rows)} if rows else {}
        self.logger.log_metrics(scalars | table, step=step)

    def close(self) -> None:
        self.logger.close()


class _Trackio:
    """Called directly: TorchRL's logger writes a row for each scalar."""

    def __init__(self, folder: Path) -> None:
        self.trackio = import_extra("trackio", "trackio")
        # It resumes by name, and two folders can have one name.
        name = f"{folder.name}-{_run_id(folder)}"
        self.run = self.trackio.init(os.environ.get("TRACKIO_PROJECT", _PROJECT), name, resume="allow", embed=False)

    def log_config(self, config: dict[str, Any]) -> None:
        self.run.config.update(config)

    def log(self, step: int, scalars: dict[str, float], rows: Rows) -> None:
        table = {"completions": self.trackio.Table(columns=_COLUMNS, data=rows)} if rows else {}
        self.run.log(scalars | table, step=step)

    def close(self) -> None:
        self.trackio.finish()


class _MLflow:
    """Called directly: TorchRL's logger can neither continue a run nor end one."""

    def __init__(self, folder: Path) -> None:
        self.mlflow = import_extra("mlflow", "mlflow")
        self.client = client = self.mlflow.MlflowClient()
        name, run_id = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT), _run_id(folder)
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        runs = client.search_runs([experiment], f"tags.rlkit_id = '{run_id}'")
        run = runs[0] if runs else client.create_run(experiment, tags={"rlkit_id": run_id}, run_name=folder.name)
        self.id, self.params = run.info.run_id, run.data.params
        client.update_run(self.id, status="RUNNING")

    def log_config(self, config: dict[str, Any]) -> None:
        # A parameter cannot be changed, so a resumed run keeps its first values.
        new = [self.mlflow.entities.Param(name, _text(x)) for name, x in config.items() if name not in self.params]
        self.client.log_batch(self.id, params=new)

    def log(self, step: int, scalars: dict[str, float], rows: Rows) -> None:
        now = int(time.time() * 1000)
        metrics = [self.mlflow.entities.Metric(_mlflow_name(name), x, now, step) for name, x in scalars.items()]
        self.client.log_batch(self.id, metrics=metrics)
        if rows:  # A file for each step, because adding to a table downloads and uploads all of it.
            table = dict(zip(_COLUMNS, map(list, zip(*rows, strict=True)), strict=True))
            self.client.log_table(self.id, table, f"completions/step-{step}.json")

    def close(self) -> None:
        self.client.set_terminated(self.id)


_TRACKERS: dict[str, Callable[[Path], _Tracker]] = {
    "tensorboard": _TensorBoard,
    "wandb": _WandB,
    "trackio": _Trackio,
    "mlflow": _MLflow,
}


def _run_id(folder: Path) -> str:
    """Random, and kept in the folder, so that it moves with the run."""
    path = folder / "logger_id"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(secrets.token_hex(4))
    return path.read_text().strip()


def _mlflow_name(name: str) -> str:
    """MLflow refuses a whole batch for one name such as ``pass@1`` or ``rewards/<lambda>/mean``."""
    parts = re.sub(r"[^\w\-. /]", "_", name.replace("@", "_at_")).split("/")
    return "/".join(part.strip(".") or "_" for part in parts)[:250]


def _row(step: int, episode: Mapping[str, Any]) -> list[Any]:
    reward = episode.get("reward")
    return [
        step,
        episode.get("group"),
        _text(episode.get("prompt", "")),
        _text(episode.get("turns") or episode.get("completion", "")),
        reward if reward is not None and math.isfinite(reward) else None,
        _text(episode.get("rewards", {})),
        _text(episode.get("stop_reason", "")),
    ]


def _text(value: Any) -> str:
    """Text as it is, and all else as JSON. No tracker can store half a surrogate pair."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text.encode(errors="replace").decode()
