"""The finished episodes of one task: their rewards, and their rows."""

from __future__ import annotations

import math
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlkit.collectors.episode import Call, Episode, Job
from rlkit.collectors.transcript import Transcript
from rlkit.data.batch import RESERVED
from rlkit.envs import Task
from rlkit.rewards.rubric import Scores, add_up


@dataclass
class Group:
    """The episodes of one task, as plain values.

    Attributes:
        id: The task's id.
        rows: For ``from_rows``. Empty if the prompt was too long, or no env started.
        failures: For the env (``"env"``) and each reward (``"rewards/<name>"``), the traceback of each call; empty
            for a call that worked.
        missing: For each reward, whether it gave no score, for each completion that it got.
        too_long: Says which prompt was skipped, if it was.
    """

    id: int
    rows: list[dict[str, Any]] = field(default_factory=list)
    failures: dict[str, list[str]] = field(default_factory=dict)
    missing: dict[str, list[bool]] = field(default_factory=dict)
    too_long: str = ""

    @property
    def has_spread(self) -> bool:
        """Whether two of its episodes have different rewards."""
        return len({row["reward"] for row in self.rows if not math.isnan(row["reward"])}) > 1


def score(task: Task, episodes: Sequence[Episode], trainer_state: Any, group: Group) -> Job:
    """Reward the episodes, and fill ``group``."""
    group.too_long = next((episode.too_long for episode in episodes if episode.too_long), "")
    if group.too_long:
        return
    if task.env is not None:
        group.failures["env"] = [episode.failure for episode in episodes]
    played = {episode: episode.transcript for episode in episodes if episode.transcript and episode.transcript.turns}
    whole = {episode: transcript for episode, transcript in played.items() if not episode.failure}
    scores = Scores()
    if task.rubric is not None and whole:
        transcripts = list(whole.values())
        arguments = {
            "messages": [transcript.turns for transcript in transcripts],
            "stop_reason": [episode.stop_reason for episode in whole],
            **{name: [value] * len(whole) for name, value in task.row.items()},
            "prompts": [transcript.prompt for transcript in transcripts],
            # As in TRL, a completion has the form of its prompt.
            "completions": [t.reply if isinstance(t.prompt, str) else t.turns for t in transcripts],
            "completion_ids": [transcript.sampled_ids() for transcript in transcripts],
            "trainer_state": trainer_state,
        }
        scores = yield Call(task.rubric.submit(task.row, **arguments))
        for name, values in scores.parts.items():
            group.missing[f"rewards/{name}"] = list(map(math.isnan, values))
            error = scores.errors.get(name)
            group.failures[f"rewards/{name}"] = ["".join(traceback.format_exception(error)) if error else ""]
    own = [_env_reward(episode) for episode in whole]
    parts = [own]
    if scores.total:
        # Beside a reward function's verdict, an env that paid nothing has paid 0.
        own = [0.0 if math.isnan(x) and not math.isnan(y) else x for x, y in zip(own, scores.total, strict=True)]
        parts = [own, scores.total]
    totals = dict(zip(whole, add_up(parts), strict=True)) if not scores.errors else {}
    numbers = {episode: i for i, episode in enumerate(whole) if scores.total}
    for episode, transcript in played.items():
        group.rows += _rows(episode, transcript, totals.get(episode, math.nan), scores, numbers.get(episode))


def _env_reward(episode: Episode) -> float:
    """NaN if the env gave none."""
    # Left unscored, the episodes that never reach the env's verdict would drop out of the baseline and the mean.
    unfinished = episode.task.env is not None and episode.task.rubric is None and not episode.done
    return float(sum(episode.rewards)) if (episode.rewards or unfinished) and not episode.failure else math.nan


def _rows(
    episode: Episode, transcript: Transcript, total: float, scores: Scores, number: int | None
) -> list[dict[str, Any]]:
    task = episode.task
    rewards = {} if math.isnan(own := _env_reward(episode)) else {"env": own}
    columns: Mapping[str, Any] = task.row
    if number is not None:
        if not math.isnan(total):
            transcript.add_reward(total - rewards.get("env", 0.0))
        rewards |= {name: values[number] for name, values in scores.parts.items()}
        columns = {**columns, **{name: values[number] for name, values in scores.extra.items()}}
    metrics = {name: sum(values) / len(values) for name, values in scores.metrics.items()} | episode.metrics
    if episode.rollout.max_turn_length:
        metrics["completions/turn_clipped_ratio"] = float(episode.turn_limited and episode.stop_reason == "length")
    shared = {
        **{f"task_{name}" if name in RESERVED else name: value for name, value in columns.items()},
        "group": task.id,
        "episode": task.id * episode.rollout.num_generations + episode.sample,
        "temperature": episode.rollout.sampling.temperature,
        "sampling": episode.rollout.sampling.cuts,
        "reward": total,
        "rewards": rewards,
        "metrics": metrics,
        "stop_reason": episode.stop_reason,
        "prompt": transcript.prompt,
        "completion": transcript.reply,
    }
    if task.env is not None:
        shared["turns"] = transcript.turns
    if task.name is not None:
        shared["task"] = task.name
    return [shared | {"part": part, "tokens": tokens} for part, tokens in enumerate(transcript.token_rows())]
