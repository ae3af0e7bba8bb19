"""The parties of an agent's episode: the reward of each, and its share of the trace."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, SupportsFloat

from rlkit.chat import Message
from rlkit.data import ROLE_STRIDE
from rlkit.episodes.trace import Call, Trace
from rlkit.errors import InputError


def read_rewards(
    result: Any, players: Collection[str], roles: Collection[str], trace: Trace
) -> dict[str, dict[str, float]]:
    """The named rewards of each trained role, from what an agent returned.

    A dict in which some key is one of ``players``, the episode's roles that may be trained, is by role. Each key
    must then be in ``roles``. Anything else is for all roles alike.
    """
    trained = sorted({call.role for call in trace.calls if call.trained})
    if not (isinstance(result, Mapping) and any(key in players for key in result)):
        return {role: _named(result, "agent") for role in trained}
    if lacking := [role for role in trained if role not in result]:
        raise InputError(f"The agent's rewards by role, {result!r:.80}, lack {lacking[0]!r}. None leaves it unscored.")
    if unknown := [key for key in result if key not in roles]:
        raise InputError(
            f"The agent's rewards are by role, but {unknown[0]!r} is none. Name each role with endpoint.as_role, "
            "and put several rewards of one role in a dict under its name."
        )
    return {role: _named(result[role], role or "agent", f"{role}/" * bool(role)) for role in trained}


def _named(result: Any, name: str, prefix: str = "") -> dict[str, float]:
    parts = {f"{prefix}{key}": x for key, x in result.items()} if isinstance(result, Mapping) else {name: result}
    with contextlib.suppress(Exception):  # An array of several numbers has __float__ too, which raises.
        if all(x is None or (isinstance(x, SupportsFloat) and not math.isinf(x)) for x in parts.values()):
            return {key: math.nan if x is None else float(x) for key, x in parts.items()}
    raise InputError(f"An agent returns a finite number, a dict of them, or None, not {result!r:.80}.")


def by_role(traces: Sequence[Trace], earlier: Collection[str]) -> dict[str, list[Trace]]:
    """For each role of a group: its trained calls in each episode, as an episode with an id of its own.

    The roles of the group's ``earlier`` episodes keep their ids.
    """
    found = sorted({call.role for trace in traces for call in trace.calls if call.trained})
    return {
        role: [_share(trace, role, index, own) for trace, own in zip(traces, _rewards(traces, role), strict=True)]
        for index, role in enumerate(dict.fromkeys([*earlier, *found]))
    }


def _rewards(traces: Sequence[Trace], role: str) -> list[dict[str, float]]:
    """A role's rewards in each episode. A name that an episode leaves out is 0, and one that has no score is absent."""
    given = [trace.role_rewards.get(role, {}) for trace in traces]
    zeros = {name: 0.0 for own in given for name, value in own.items() if not math.isnan(value)}
    if not zeros and traces[0].task.rubric is None:
        zeros = {role or "agent": 0.0}
    paid = [{} if all(map(math.isnan, own.values())) else zeros | own for own in given]
    return [
        dict(zeros) if trace.forfeited and not trace.failure else {k: x for k, x in own.items() if not math.isnan(x)}
        for trace, own in zip(traces, paid, strict=True)
    ]


def _share(trace: Trace, role: str, index: int, rewards: dict[str, float]) -> Trace:
    calls = [call for call in trace.calls if call.trained and call.role == role]
    task = replace(trace.task, id=trace.task.id + index * ROLE_STRIDE)
    share = replace(trace, task=task, episode=trace.episode + index * ROLE_STRIDE, calls=calls, rewards=rewards)
    if calls:
        calls[-1].reward += sum(rewards.values())
        share.prompt, share.turns = task.prompt or list(calls[0].messages), _turns(calls)
    return share


def _turns(calls: Sequence[Call]) -> list[Message]:
    """The messages after the first prompt. Those that a call has from an earlier one are not repeated."""
    seen, turns = {id(message) for message in calls[0].messages}, []
    for call in calls:
        turns += [message for message in call.history if id(message) not in seen]
        seen.update(map(id, call.history))
    return turns
