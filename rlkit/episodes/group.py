"""The finished episodes of one task: their rewards, and their rows."""

from __future__ import annotations

import itertools
import math
import traceback
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlkit.chat import as_messages
from rlkit.data import ROLE_STRIDE
from rlkit.data.batch import RESERVED
from rlkit.engines import Sampling
from rlkit.episodes.agents.roles import by_role
from rlkit.episodes.awaitables import result_of
from rlkit.episodes.trace import Call, Trace, to_rows
from rlkit.errors import InputError
from rlkit.message_text import MessageText
from rlkit.rewards.rubric import Scores, add_up


@dataclass
class Group:
    """The episodes of one task, as plain values.

    Attributes:
        id: The task's id.
        rewards: That of each episode, or the mean over its roles; NaN where it was not scored.
        rows: For ``from_rows``. Empty if the prompt was too long, or no env started.
        failures: For ``"env"``, ``"agent"`` and each ``"rewards/<name>"``, the traceback of each call; empty for a
            call that worked.
        missing: For each reward, whether it gave no score, for each completion that it got.
        too_long: Says which prompt was skipped, if it was.
        roles: For each trained role of an agent, in the order of their ids: its reward in each episode.
    """

    id: int
    rewards: list[float] = field(default_factory=list)
    rows: list[dict[str, Any]] = field(default_factory=list)
    failures: dict[str, list[str]] = field(default_factory=dict)
    missing: dict[str, list[bool]] = field(default_factory=dict)
    too_long: str = ""
    roles: dict[str, list[float]] = field(default_factory=dict)

    @property
    def has_spread(self) -> bool:
        """Whether two of its episodes have different rewards, in the same role."""
        scored = {(row["group"], row["reward"]) for row in self.rows if not math.isnan(row["reward"])}
        return len(scored) > len({group for group, _ in scored})

    @property
    def widest_rewards(self) -> list[float]:
        """``rewards``, or those of the role in which they differ most: in a zero-sum game the mean never does."""
        return max(self.roles.values(), key=_width, default=self.rewards)

    def extend(self, other: Group) -> None:
        """Take on more episodes of the same task."""
        before, after = [math.nan] * len(self.rewards), [math.nan] * len(other.rewards)
        for role in self.roles | other.roles:
            self.roles[role] = self.roles.get(role, before) + other.roles.get(role, after)
        self.rewards += other.rewards
        self.rows += other.rows
        for name, tracebacks in other.failures.items():
            self.failures.setdefault(name, []).extend(tracebacks)
        for name, gaps in other.missing.items():
            self.missing.setdefault(name, []).extend(gaps)
        self.too_long = "" if self.rows else other.too_long


def _width(rewards: Sequence[float]) -> float:
    known = [reward for reward in rewards if not math.isnan(reward)]
    return max(known) - min(known) if len(known) > 1 else -1.0


async def score(traces: Sequence[Trace], sampling: Sampling, trainer_state: Any, roles: Collection[str] = ()) -> Group:
    """Reward the finished episodes of a task, and make their rows. ``roles`` are those of its earlier episodes."""
    task = traces[0].task
    if too_long := next((trace.too_long for trace in traces if trace.too_long), ""):
        return Group(task.id, [math.nan] * len(traces), too_long=too_long)
    group = Group(task.id)
    if task.agent is None:
        if task.env is not None:
            group.failures["env"] = [trace.failure for trace in traces]
        await _add(group, traces, sampling, trainer_state)
        group.rewards = [trace.reward for trace in traces]
        return group
    group.failures["agent"] = [trace.failure for trace in traces]
    for role, shares in by_role(traces, roles).items():
        await _add(group, shares, sampling, trainer_state)
        group.roles[role] = [share.reward for share in shares]
    for i, trace in enumerate(traces):
        known = [rewards[i] for rewards in group.roles.values() if not math.isnan(rewards[i])]
        group.rewards.append(sum(known) / len(known) if known else math.nan)
        row = next((row for row in group.rows if row["episode"] % ROLE_STRIDE == trace.episode), None)
        if row and (untrained := [_record(call) for call in trace.calls if not call.trained]):
            row["untrained"] = untrained
    if task.rubric is None:
        group.missing["rewards/agent"] = [math.isnan(reward) for reward in group.rewards]
    return group


async def _add(group: Group, traces: Sequence[Trace], sampling: Sampling, trainer_state: Any) -> None:
    """Score episodes that share a baseline, and give the group their rows."""
    task, scores = traces[0].task, Scores()
    whole = [trace for trace in traces if trace.calls and not trace.failure]
    if task.rubric is not None and whole:
        scores = await result_of(task.rubric.submit(task.row, trainer_state=trainer_state, **_arguments(whole)))
        for name, values in scores.parts.items():
            if any(name in trace.rewards for trace in whole):
                raise InputError(f'An agent or env and a reward function both give a reward "{name}". Rename one.')
            group.missing.setdefault(f"rewards/{name}", []).extend(map(math.isnan, values))
            failure = "".join(traceback.format_exception(error)) if (error := scores.errors.get(name)) else ""
            group.failures.setdefault(f"rewards/{name}", []).append(failure)
    _assign(whole, scores)
    for trace in whole if not scores.errors else ():  # What failed or hung may still be using its instance.
        if trace.env:
            trace.env.release()
    extra = {trace.episode: {name: values[i] for name, values in scores.extra.items()} for i, trace in enumerate(whole)}
    logged = {name: sum(values) / len(values) for name, values in scores.metrics.items()}
    shared = {"temperature": sampling.temperature, "sampling": sampling.cuts}
    for trace in traces:
        if trace.calls:
            columns = _columns(trace, extra.get(trace.episode, {})) | shared | {"metrics": logged | trace.metrics}
            group.rows += [columns | row for row in to_rows(trace)]


def _record(call: Call) -> dict[str, Any]:
    """A call that is in no row, for the run's report."""
    ids = {"input": list(call.input.ids), "output": call.generation.ids}
    return {"turn": call.turn, "role": call.role, **ids} | ({"lost": True} if call.lost else {})


def _arguments(traces: Sequence[Trace]) -> dict[str, Any]:
    # A text prompt stays text beside its pictures, so that rows with and without them look alike.
    prompts = [t.task.text if t.task.text and t.prompt == t.task.prompt else t.prompt for t in traces]
    return {
        "full_prompts": [trace.prompt for trace in traces],
        "messages": [trace.turns for trace in traces],
        "stop_reason": [trace.stop_reason for trace in traces],
        **{name: [value] * len(traces) for name, value in traces[0].task.row.items()},
        "prompts": [
            MessageText.of(x, as_messages(x, t.task.system_prompt)) if isinstance(x, str) else x
            for t, x in zip(traces, prompts, strict=True)
        ],
        # As in TRL, a completion has the form of its prompt.
        "completions": [
            MessageText.of(t.calls[-1].text, t.turns) if isinstance(x, str) else t.turns
            for t, x in zip(traces, prompts, strict=True)
        ],
        "completion_ids": [trace.sampled_ids() for trace in traces],
        **({"environments": [trace.env.environment for trace in traces]} if traces[0].env else {}),
    }


def _assign(traces: Sequence[Trace], scores: Scores) -> None:
    """Add the rubric's scores to the envs' or agents' own. What is not for a token of its own goes on the last."""
    names = dict.fromkeys(name for trace in traces for name in trace.rewards)
    own = add_up([[trace.rewards.get(name, math.nan) for trace in traces] for name in names or [""]])
    parts = [own]
    if scores.total:
        # Beside a reward function's verdict, an env that paid nothing has paid 0.
        own = [0.0 if math.isnan(x) and not math.isnan(y) else x for x, y in zip(own, scores.total, strict=True)]
        parts = [own, scores.total]
    for i, (trace, total) in enumerate(zip(traces, add_up(parts), strict=True)):
        paid = sum(trace.rewards.values())
        trace.rewards |= {name: values[i] for name, values in scores.parts.items()}
        if scores.errors or math.isnan(total):
            continue
        trace.reward = total
        if per_token := scores.tokens.get(i, ()):
            remaining = iter(per_token)
            for call in trace.calls:
                call.token_rewards = list(itertools.islice(remaining, len(call.generation.ids)))
        trace.calls[-1].reward += total - paid - sum(per_token)


def _columns(trace: Trace, extra: dict[str, Any]) -> dict[str, Any]:
    task = trace.task
    columns = {f"task_{name}" if name in RESERVED else name: value for name, value in {**task.row, **extra}.items()}
    columns |= {"rewards": trace.rewards, "stop_reason": trace.stop_reason}
    columns |= {"prompt": trace.prompt, "completion": trace.calls[-1].text}
    if task.env is not None or task.agent is not None:
        columns["turns"] = trace.turns
    if task.name is not None:
        columns["task"] = task.name
    return columns
