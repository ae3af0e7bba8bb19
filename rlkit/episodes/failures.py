"""Counts what went wrong while collecting, and stops a run in which something never works."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence

from rlkit.episodes.group import Group
from rlkit.errors import InputError, RunError

logger = logging.getLogger(__name__)

_MOST_SKIPPED = 1000
_MOST_FAILED_ROUNDS = 5
_MOST_GROUPS_IN_DOUBT = 5


class FailureMonitor:
    """What the rounds so far have shown.

    Attributes:
        counts: The metrics of the latest batch.
        unproven: The latest traceback of each env or reward that has failed, and has never worked.
    """

    def __init__(self) -> None:
        self.counts: defaultdict[str, float] = defaultdict(int)
        self._missing: dict[str, list[bool]] = {}
        self.unproven: dict[str, str] = {}
        self._groups_in_doubt: Counter[str] = Counter()
        self._worked: set[str] = set()
        self._reported: set[str] = set()
        self._failed_rounds: Counter[str] = Counter()
        self._skipped_in_a_row = 0

    def new_batch(self) -> None:
        self.counts.clear()
        self._missing.clear()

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
            for name, gaps in group.missing.items():
                self._missing.setdefault(name, []).extend(gaps)
        for name, outcomes in calls.items():
            failures = [outcome for outcome in outcomes if outcome]
            self.counts[f"{name}/failures"] += len(failures)
            if len(failures) < len(outcomes):
                self._worked.add(name)
                self.unproven.pop(name, None)
            elif name not in self._worked:
                self.unproven[name] = failures[-1]
            self._failed_rounds[name] = self._failed_rounds[name] + 1 if len(failures) == len(outcomes) else 0
            if self._failed_rounds[name] >= _MOST_FAILED_ROUNDS:
                raise _always_fails(name, failures[-1])
        for name, failure in self.unproven.items():  # Only its own groups count: a mixture may draw it rarely.
            self._groups_in_doubt[name] += sum(name in group.failures for group in groups)
            if self._groups_in_doubt[name] >= _MOST_GROUPS_IN_DOUBT:
                raise _always_fails(name, failure)
        for name, outcomes in calls.items():
            if failure := next(filter(None, outcomes), ""):
                self._report(f"{name}/failures", f"A call of {name} failed; its episodes are not scored:\n{failure}")
        for name, gaps in self._missing.items():
            self.counts[f"{name}/missing"] = sum(gaps) / len(gaps)
            if 2 * sum(gaps) > len(gaps) and not self.counts[f"{name}/failures"]:
                self._report(f"{name}/missing", f"{name} gave no score to {sum(gaps)} of {len(gaps)} completions.")

    def require_proven(self) -> None:
        """Stop if an env or a reward has only ever failed."""
        if self.unproven:
            raise _always_fails(*next(iter(self.unproven.items())))

    def _report(self, metric: str, text: str) -> None:
        if metric not in self._reported:
            self._reported.add(metric)
            logger.warning("%s\nFrom here on, these are only counted, in %s.", text.rstrip(), metric)


def _always_fails(name: str, failure: str) -> RunError:
    return RunError(f"Every call of {name} fails:\n{failure}")
