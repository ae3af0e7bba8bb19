"""An episode as plain data, and as rows of a batch. Sampled tokens stay as they were drawn."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlkit.chat import Message
from rlkit.data.batch import MEDIA, TOKEN_TYPES
from rlkit.engines import Generation
from rlkit.model_input import ModelInput
from rlkit.tasks import Prompt, Task


@dataclass(slots=True)
class Call:
    """One turn: a request to the policy, with the exact tokens that it read and generated.

    Attributes:
        input: What the model read.
        generation: What it wrote. A stored reply has ids alone.
        role: Who asked, in an episode of several parties. Calls of different roles never share a row.
        messages: The conversation that it answered.
        reply: The generation as the assistant's message.
        text: The generation as text, with any tool calls as they were written.
        trained: Whether its tokens are in the loss mask.
        reward: Goes on its last token.
        token_rewards: Empty, or one more reward for each of its tokens.
        turn: Its number in the episode, from 1. By default, its place in the trace.
        opening: The end of ``input`` that begins the reply, where a tool call is forced.
        stop: The caller's stop string that ended it. ``reply`` and ``text`` end before that.
        lost: Whether the reply never reached the caller. It is then not trained.
    """

    input: ModelInput
    generation: Generation
    role: str = ""
    messages: Sequence[Message] = ()
    reply: Message = field(default_factory=dict)
    text: str = ""
    trained: bool = True
    reward: float = 0.0
    token_rewards: Sequence[float] = ()
    turn: int = 0
    opening: Sequence[int] = ()
    stop: str | None = None
    lost: bool = False

    @property
    def history(self) -> list[Message]:
        """The conversation with the reply."""
        return [*self.messages, self.reply]


@dataclass(slots=True)
class Trace:
    """The record of an episode (a rollout, or trajectory), as plain data.

    Attributes:
        task: What it was given.
        episode: Its id in a batch.
        calls: In the order in which they ended.
        rewards: Each reward's own value, by name.
        reward: Their weighted sum; NaN if it was not scored.
        stop_reason: Why it ended.
        prompt: That of the first call, as it was given.
        turns: The messages after the prompt.
        metrics: What its env logged.
        failure: The traceback, if its env or agent failed.
        too_long: Says how long the prompt is, if that kept it from starting.
        role_rewards: What an agent gave each role, by name; NaN for a missing score.
        forfeited: Whether a limit ended its agent before it gave any reward.
        env: One from TRL, whose instance the rewards read.
    """

    task: Task
    episode: int = 0
    calls: list[Call] = field(default_factory=list)
    rewards: dict[str, float] = field(default_factory=dict)
    reward: float = math.nan
    stop_reason: str = ""
    prompt: Prompt = ""
    turns: list[Message] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    failure: str = ""
    too_long: str = ""
    role_rewards: dict[str, dict[str, float]] = field(default_factory=dict)
    forfeited: bool = False
    env: Any = None

    def fail(self, stop_reason: str, failure: str) -> None:
        """End it unscored."""
        self.stop_reason, self.failure = stop_reason, failure
        self.rewards.clear()

    def sampled_ids(self) -> list[int]:
        """The tokens of all its calls, in order."""
        ids: list[int] = []
        for call in self.calls:
            ids += call.generation.ids
        return ids


def share_experts(call: Call, earlier: Sequence[Call]) -> None:
    """Let ``call`` point to the experts of the call that it extends, or a long episode would hold them many times."""
    for other in reversed(earlier) if call.generation.experts else ():
        if call.input.starts_with(other.input.extended(other.generation.ids)):
            known = other.generation.experts
            call.generation.experts = [*known, np.concatenate(call.generation.experts)[sum(map(len, known)) :].copy()]
            return


def to_rows(trace: Trace) -> list[dict[str, Any]]:
    """The rows of an episode, for ``from_rows``. Calls that extend one another, token for token, become one row.

    Each trained token is ``sampled`` in exactly one row, in the context that it was drawn in. Where two calls extend
    the same one, the second starts a row that has the shared part as context.
    """
    chains: list[list[tuple[int, Call]]] = []
    for place, call in enumerate(trace.calls, 1):
        if not call.trained:
            continue
        turn = call.turn or place
        for chain in reversed(chains):
            last = chain[-1][1]
            if last.role == call.role and call.input.starts_with(last.input.extended(last.generation.ids)):
                chain.append((turn, call))
                break
        else:
            chains.append([(turn, call)])
    rows = []
    for part, chain in enumerate(chains):
        row: dict[str, Any] = {"group": trace.task.id, "episode": trace.episode, "part": part, "reward": trace.reward}
        if media := chain[-1][1].input.media:
            row[MEDIA] = media
        rows.append(row | {"tokens": _tokens(chain)} | ({"role": role} if (role := chain[0][1].role) else {}))
    return rows


def _tokens(chain: Sequence[tuple[int, Call]]) -> dict[str, Any]:
    """The token fields of one row. Stored replies have no log-probs, versions or rewards."""
    last = chain[-1][1]
    ids, drawn = [*last.input.ids, *last.generation.ids], bool(last.generation.log_probs)
    names = ("sampled", "turn", "engine_log_prob", "policy_version", "reward") if drawn else ("sampled", "turn")
    tokens: dict[str, Any] = {name: np.zeros(len(ids), TOKEN_TYPES.get(name, np.float32)) for name in names}
    for turn, call in chain:
        generation, start = call.generation, len(call.input.ids)
        place = slice(start, start + len(generation.ids))
        tokens["sampled"][place], tokens["turn"][place] = True, turn
        if drawn:
            tokens["engine_log_prob"][place] = generation.log_probs
            tokens["policy_version"][place] = generation.versions
            if generation.top:
                for kind, top in zip(("id", "log_prob"), np.stack(generation.top, 1), strict=True):
                    tokens.setdefault(f"engine_top_{kind}", np.zeros((len(ids), top.shape[1]), top.dtype))[place] = top
            if call.token_rewards:
                tokens["reward"][place] = call.token_rewards
            tokens["reward"][place.stop - 1] += call.reward
    for _, call in reversed(chain):  # A token that several calls read keeps the experts of the first.
        if call.generation.experts:
            chosen = np.concatenate(call.generation.experts)[: len(call.input.ids) + len(call.generation.ids) - 1]
            tokens.setdefault("experts", np.zeros((len(ids), *chosen.shape[1:]), chosen.dtype))[: len(chosen)] = chosen
    return {"id": np.array(ids, np.int64), **tokens}
