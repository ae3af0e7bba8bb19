"""Says so when a run goes on but cannot be learning what it should."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Mapping

logger = logging.getLogger(__name__)

PATIENCE = 10
"""Steps in a row for which a symptom must last."""

_CUT_OFF, _MISSING, _ENTROPY_LEFT, _GAP = 0.5, 0.5, 0.05, 0.1


class Health:
    """Watches each step's metrics, and warns once for each spell of a symptom."""

    def __init__(self) -> None:
        self._spells: dict[str, int] = {}
        self._given: set[str] = set()
        self._top_entropy = 0.0

    def check(self, metrics: Mapping[str, float], grouped: bool = True) -> None:
        """``grouped`` is whether a prompt has several episodes."""
        symptoms = self._of_rewards(metrics, grouped) | self._of_sampling(metrics)
        self._spells = {name: self._spells.get(name, 0) + 1 for name in symptoms}
        for name, text in symptoms.items():
            if self._spells[name] == PATIENCE:
                logger.warning("For %d steps, %s", PATIENCE, text)

    def _of_rewards(self, metrics: Mapping[str, float], grouped: bool) -> dict[str, str]:
        found = {}
        if metrics.get("frac_reward_missing") == 1:
            found["unscored"] = "no episode has had a reward. Check that a reward or the env returns numbers."
        elif grouped and metrics.get("frac_reward_zero_std") == 1:
            found["flat"] = (
                f"no group has had two different rewards (the mean is {metrics['reward']:.3g}), so there is nothing "
                "to learn from. The tasks are too hard or too easy, or the reward does not tell completions apart."
            )
        for key, mean in metrics.items():
            if (match := re.fullmatch("rewards/(.+)/mean", key)) and (name := match[1]) not in self._given:
                if abs(mean) > 0 or metrics.get(f"rewards/{name}/std", 0) > 0:
                    self._given.add(name)
                else:
                    value = "None" if math.isnan(mean) else "0"
                    found[key] = f'the reward "{name}" has given only {value}. Try it on a line of rollouts.jsonl.'
            elif (match := re.fullmatch("rewards/(.+)/missing", key)) and mean > _MISSING and match[1] in self._given:
                found[key] = (
                    f'the reward "{match[1]}" has given no score to most completions ({mean:.0%} now), and teaches '
                    "nothing about those. Unless it is meant for only some tasks, find out why it fails."
                )
        return found

    def _of_sampling(self, metrics: Mapping[str, float]) -> dict[str, str]:
        found = {}
        if (share := metrics.get("completions/clipped_ratio", 0)) > _CUT_OFF:
            by_turn = metrics.get("completions/turn_clipped_ratio", 0) > share / 2
            remedy = "--max_turn_length, or end turns with --stop" if by_turn else "--max_completion_length"
            found["cut"] = f"most episodes have been cut off ({share:.0%} now). Raise {remedy}."
        entropy = metrics.get("entropy", math.nan)
        self._top_entropy = max(self._top_entropy, entropy)
        if entropy < _ENTROPY_LEFT * self._top_entropy:
            found["entropy"] = (
                f"entropy has collapsed (from {self._top_entropy:.3g} to {entropy:.3g}): the policy hardly explores. "
                "Unless the task is solved, lower --learning_rate."
            )
        if (gap := metrics.get("sampling/sampling_logp_difference/mean", 0)) > _GAP:
            found["gap"] = (
                f"the engine's and the learner's log-probs have been apart (by {gap:.2g} a token). "
                "The usual causes are stale rollouts, a top-p or top-k cut, and an engine in another number format."
            )
        return found
