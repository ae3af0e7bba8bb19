"""When a run saves a checkpoint by time, and which checkpoints it keeps."""

from __future__ import annotations

import logging
import time
from typing import Any

from rlkit.distributed import ranks
from rlkit.run_folder import RunFolder
from rlkit.training.checkpoints import Checkpoints

logger = logging.getLogger(__name__)


class Saver:
    """Keeps the last ``limit`` checkpoints and the best. All ranks call each method together.

    A checkpoint that is saved by time pushes none of those out, and the next one replaces it.
    """

    def __init__(self, folder: RunFolder, minutes: float, limit: int) -> None:
        self.folder, self.minutes, self.limit = folder, minutes, limit
        self.checkpoints = Checkpoints(folder.path / "checkpoints")
        self._by_time: int | None = None
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since = time.monotonic()

    def time_is_up(self, step_time: float) -> bool:
        """Whether one more step would end too long after the last checkpoint."""
        return bool(self.minutes) and ranks.on_first(
            lambda: time.monotonic() - self._since + step_time >= 60 * self.minutes
        )

    def still_to_fit(self, keeps_best: bool) -> int:
        """How many more checkpoints may be on the disk at once. A new one is whole before an old one goes."""
        return max(1, self.limit + keeps_best + bool(self.minutes) + 1 - len(self.checkpoints.steps()))

    def load(self) -> dict[str, Any] | None:
        state = self.checkpoints.load()
        self._by_time = self.checkpoints.latest if state and state.get("by time") else None
        return state

    def save(self, step: int, state: dict[str, Any], best: int, by_time: bool) -> None:
        """A failure is reported and the run goes on: stopping would lose the steps that the next try may save."""
        ranks.on_first(self.folder.check_present)
        try:
            ranks.on_first(self.folder.flush)
            self.checkpoints.save(step, state | {"by time": by_time})
        except OSError as error:
            latest = self.checkpoints.latest
            left = "There is no earlier one." if latest is None else f"{self.checkpoints.folder(latest)} is intact."
            logger.warning("The checkpoint of step %d could not be saved: %s\n%s", step, error, left)
        else:
            replaced = [] if self._by_time is None or self._by_time == step else [self._by_time]
            self.checkpoints.prune(self.limit + by_time, also=[best], drop=replaced)
            self._by_time = step if by_time else None
        self.restart_clock()
