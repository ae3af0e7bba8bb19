"""The experiment trackers, each behind the same three methods. ``docs/loggers.md`` describes them."""

from __future__ import annotations

import json
import os
import re
import secrets
import textwrap
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from rlkit.errors import import_extra

_PROJECT = "rlkit"
COLUMNS = ["step", "group", "prompt", "completion", "reward", "rewards", "stop_reason"]

Rows = list[list[Any]]
"""A row of ``COLUMNS`` for each episode."""


class Tracker(Protocol):
    def log_config(self, config: dict[str, Any]) -> None: ...
    def log(self, step: int, scalars: dict[str, float], rows: Rows) -> None: ...
    def close(self) -> None: ...


class TorchRLTracker:
    def __init__(self, torchrl_logger: Any) -> None:
        self.logger = torchrl_logger

    def log_config(self, config: dict[str, Any]) -> None:
        # TensorBoard's hyperparameters cannot be lists or dicts.
        self.logger.log_hparams({name: as_text(x) if isinstance(x, list | dict) else x for name, x in config.items()})

    def log(self, step: int, scalars: dict[str, float], rows: Rows) -> None:
        self.logger.log_metrics(scalars, step=step)

    def close(self) -> None:
        self.logger.flush()


class _TensorBoard:
    """It has no tables, and renders text as Markdown: an indented block is shown as it was written."""

    def __init__(self, folder: Path, has_secrets: bool) -> None:
        from torchrl.record.loggers import TensorboardLogger

        self.logger = TensorboardLogger("tensorboard", str(folder))

    def log_config(self, config: dict[str, Any]) -> None:
        self._add_text("config", json.dumps(config, indent=2), 0)  # log_hparams would start a second run.

    def log(self, step: int, scalars: dict[str, float], rows: Rows) -> None:
        self.logger.log_metrics(scalars, step=step)
        if rows:
            episodes = ("\n".join(f"{name}: {x}" for name, x in zip(COLUMNS, row, strict=True)) for row in rows)
            self._add_text("completions", "\n\n".join(episodes), step)

    def close(self) -> None:
        self.logger.close()

    def _add_text(self, tag: str, text: str, step: int) -> None:
        self.logger.experiment.add_text(tag, textwrap.indent(text, "    "), step)


class _WandB:
    def __init__(self, folder: Path, has_secrets: bool) -> None:
        from torchrl.record.loggers import WandbLogger

        project = os.environ.get("WANDB_PROJECT", _PROJECT)
        name = os.environ.get("WANDB_NAME", folder.name)
        # It uploads the terminal's output, where a traceback may quote a secret.
        options = {
            "project": project,
            "log_env_packages": False,
            "settings": {"console": "off"} if has_secrets else None,
        }
        self.logger = WandbLogger(name, save_dir=folder, id=_run_id(folder), **options)

    def log_config(self, config: dict[str, Any]) -> None:
        self.logger.log_hparams(config)

    def log(self, step: int, scalars: dict[str, float], rows: Rows) -> None:
        table = {"completions": import_extra("wandb", "wandb").Table(columns=COLUMNS, data=rows)} if rows else {}
        self.logger.log_metrics(scalars | table, step=step)

    def close(self) -> None:
        self.logger.close()


class _Trackio:
    """Called directly: TorchRL's logger writes a row for each scalar."""

    def __init__(self, folder: Path, has_secrets: bool) -> None:
        self.trackio = import_extra("trackio", "trackio")
        # It resumes by name, and two folders can have one name.
        name = f"{folder.name}-{_run_id(folder)}"
        self.run = self.trackio.init(os.environ.get("TRACKIO_PROJECT", _PROJECT), name, resume="allow", embed=False)

    def log_config(self, config: dict[str, Any]) -> None:
        self.run.config.update(config)

    def log(self, step: int, scalars: dict[str, float], rows: Rows) -> None:
        table = {"completions": self.trackio.Table(columns=COLUMNS, data=rows)} if rows else {}
        self.run.log(scalars | table, step=step)

    def close(self) -> None:
        self.trackio.finish()


class _MLflow:
    """Called directly: TorchRL's logger can neither continue a run nor end one."""

    def __init__(self, folder: Path, has_secrets: bool) -> None:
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
        new = [self.mlflow.entities.Param(name, as_text(x)) for name, x in config.items() if name not in self.params]
        self.client.log_batch(self.id, params=new)

    def log(self, step: int, scalars: dict[str, float], rows: Rows) -> None:
        now = int(time.time() * 1000)
        metrics = [self.mlflow.entities.Metric(_mlflow_name(name), x, now, step) for name, x in scalars.items()]
        self.client.log_batch(self.id, metrics=metrics)
        if rows:  # A file for each step, because adding to a table downloads and uploads all of it.
            table = dict(zip(COLUMNS, map(list, zip(*rows, strict=True)), strict=True))
            self.client.log_table(self.id, table, f"completions/step-{step}.json")

    def close(self) -> None:
        self.client.set_terminated(self.id)


TRACKERS: dict[str, Callable[[Path, bool], Tracker]] = {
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


def as_text(value: Any) -> str:
    """Text as it is, and all else as JSON. No tracker can store half a surrogate pair."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text.encode(errors="replace").decode()
