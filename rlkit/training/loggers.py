"""Copies of a run's metrics and completions, for experiment trackers."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import numbers
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlkit.errors import InputError, import_extra
from rlkit.process import keeping_start_method
from rlkit.redaction import secret_remover, without_secrets
from rlkit.training.trackers import TRACKERS, TorchRLTracker, Tracker, as_text

logger = logging.getLogger(__name__)

_TABLE_EVERY = 10
_MOST_FAILURES = 3


@dataclass
class _Guarded:
    """A tracker whose errors are counted, and reported once."""

    name: str
    tracker: Tracker
    failures_in_a_row: int = 0
    warned: bool = False

    def attempt(self, call: Callable[..., None], *args: Any) -> None:
        try:
            call(*args)
            self.failures_in_a_row = 0
        except Exception as error:
            if not self.warned:
                logger.warning(
                    "The %s logger failed: %r\nThe run goes on, and its folder has every metric. "
                    "After %d failures in a row this logger is dropped, with no further warning.",
                    self.name,
                    error,
                    _MOST_FAILURES,
                )
            self.failures_in_a_row, self.warned = self.failures_in_a_row + 1, True


class Loggers:
    """Sends each step to every tracker. One that fails warns once, and never ends the run.

    Args:
        report_to: ``"tensorboard"``, ``"wandb"``, ``"trackio"``, ``"mlflow"``, or TorchRL loggers. ``"none"``
            is passed over.
        folder: The run's folder. Opened again on the same folder, each tracker continues the same run.
        config: The run's settings. Its secrets reach no tracker.
    """

    def __init__(self, report_to: Sequence[Any] | str, folder: Path, config: Mapping[str, Any]) -> None:
        self._trackers: list[_Guarded] = []
        config = json.loads(json.dumps(dict(config), default=str))
        self._hide = secret_remover(config)
        shown = without_secrets(config)
        has_secrets = shown != config
        for target in check_loggers(report_to):
            name = target if isinstance(target, str) else type(target).__name__
            try:
                with keeping_start_method(), _hidden_command() if has_secrets else contextlib.nullcontext():
                    tracker = (
                        TRACKERS[target](folder, has_secrets) if isinstance(target, str) else TorchRLTracker(target)
                    )
            except Exception as error:
                logger.warning("The %s logger did not start, and the run goes on without it: %r", name, error)
                continue
            self._trackers.append(one := _Guarded(name, tracker))
            one.attempt(tracker.log_config, shown)

    def log(self, step: int, metrics: Mapping[str, Any], episodes: Sequence[Mapping[str, Any]] = ()) -> None:
        """Log the finite metrics and, at step 1 and every tenth, the episodes. A step may be logged several times."""
        scalars = {
            name: float(value)
            for name, value in metrics.items()
            if name != "step" and isinstance(value, numbers.Real) and math.isfinite(value)
        }
        due = self._trackers and (step == 1 or step % _TABLE_EVERY == 0)
        rows = [_row(step, self._hide(episode)) for episode in episodes] if due else []
        for one in self._trackers:
            # A dead server costs a time-out for each call, so a tracker that keeps failing is left alone.
            if one.failures_in_a_row < _MOST_FAILURES:
                one.attempt(one.tracker.log, step, scalars, rows)

    def close(self) -> None:
        """Finish the named trackers. A TorchRL logger is only flushed: it belongs to the caller."""
        for one in self._trackers:
            one.attempt(one.tracker.close)
        self._trackers = []


def check_loggers(report_to: Sequence[Any] | str) -> list[Any]:
    """Each target once. Refuses an unknown name or a missing package, without starting anything."""
    targets = [x for x in ([report_to] if isinstance(report_to, str) else report_to) if x != "none"]
    for target in targets:
        if isinstance(target, str) and target in TRACKERS:
            import_extra(target, target)
        elif not hasattr(target, "log_metrics"):
            raise InputError(f"--report_to takes {', '.join(TRACKERS)}, or in Python a TorchRL logger; not {target!r}.")
    return list(dict.fromkeys(targets))


@contextlib.contextmanager
def _hidden_command() -> Iterator[None]:
    """W&B and Trackio record the command line when they start."""
    before = sys.argv, sys.orig_argv
    sys.argv, sys.orig_argv = sys.argv[:1], sys.orig_argv[:1]
    try:
        yield
    finally:
        sys.argv, sys.orig_argv = before


def _row(step: int, episode: Mapping[str, Any]) -> list[Any]:
    """In the order of ``trackers.COLUMNS``."""
    reward = episode.get("reward")
    return [
        step,
        episode.get("group"),
        as_text(episode.get("prompt", "")),
        as_text(episode.get("turns") or episode.get("completion", "")),
        reward if reward is not None and math.isfinite(reward) else None,
        as_text(episode.get("rewards", {})),
        as_text(episode.get("stop_reason", "")),
    ]
