"""Counts what went wrong while collecting, and stops a run in which something never works."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence

from rlkit.collectors.rollout import Group
from rlkit.errors import InputError, RunError

logger = logging.getLogger(__name__)

_MOST_SKIPPED = 1000
_MOST_FAILED_ROUNDS = 5


class Tally:
    """``counts`` holds the metrics of the latest batch."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._worked: set[str] = set()
        self._reported: set[str] = set()
        self._failed_rounds: Counter[str] = Counter()
        self._skipped_in_a_row = 0

    def add(self, groups: Sequence[Group]) -> None:
        """Take one round of groups."""
        calls: dict[str, list[str]] = {}
        for group in groups:
            self.counts["prompts/skipped"] += bool(group.too_long)
            self._skipped_in_a_row = self._skipped_in_a_row + 1 if group.too_long else 0
            if self._skipped_in_a_row >= _MOST_SKIPPED:
                raise InputError(
                    f"{_MOST_SKIPPED} prompts in a row were too long: {group.too_long}. See --max_prompt_length."
                )
            if group.too_long:
                self._report("prompts/skipped", f"A prompt is too long: {group.too_long}.")
            for name, failures in group.failures.items():
                calls.setdefault(name, []).extend(failures)
        for name, outcomes in calls.items():
            failures = [outcome for outcome in outcomes if outcome]
            self.counts[f"{name}/failures"] += len(failures)
            if len(failures) < len(outcomes):
                self._worked.add(name)
            self._failed_rounds[name] = self._failed_rounds[name] + 1 if len(failures) == len(outcomes) else 0
            if self._failed_rounds[name] >= (_MOST_FAILED_ROUNDS if name in self._worked else 1):
                raise RunError(f"Every call of {name} fails:\n{failures[-1]}")
            if failures:
                self._report(
                    f"{name}/failures", f"A call of {name} failed; its episodes are not scored:\n{failures[0]}"
                )

    def _report(self, metric: str, text: str) -> None:
        if metric not in self._reported:
            self._reported.add(metric)
            logger.warning("%s\nFrom here on, these are only counted, in %s.", text.rstrip(), metric)
