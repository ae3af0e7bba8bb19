"""Episodes as JSON, for people to read."""

from __future__ import annotations

import json
import math
import statistics
from collections import defaultdict
from typing import Any

import torch
from tensordict import TensorDict

from rlkit.data import ROLE_STRIDE, column, group_rewards
from rlkit.data.batch import MEDIA, RESERVED, leaves
from rlkit.training.call_tree import MOST_CHARACTERS, CallTrees, cut

Record = dict[str, Any]

EPISODES_WITH_CALLS = 64
_EPISODES, _COLUMN_CHARACTERS = 8, 1024
_OF_A_ROW = ("role", "untrained", MEDIA)


def step_records(batch: TensorDict, tokenizer: Any) -> list[Record]:
    """A sample of a step's episodes, with all long texts shortened."""
    records = episode_records(rows_to_show(batch), tokenizer)
    messages = ("prompt", "completion", "turns")
    return [record | {key: _shortened(record[key]) for key in messages if key in record} for record in records]


def rows_to_show(batch: TensorDict) -> TensorDict:
    """Up to 8 episodes of each of 2 groups: the first group and the first other one with spread."""
    rewards = group_rewards(batch)
    with_spread = {group % ROLE_STRIDE for group, own in rewards.items() if len(set(own)) > 1}
    groups, episodes = batch["group"] % ROLE_STRIDE, batch["episode"] % ROLE_STRIDE
    first, *others = groups.unique().tolist()
    chosen = [first, *sorted(others, key=lambda group: group not in with_spread)[:1]]
    return batch[torch.isin(episodes, torch.cat([episodes[groups == group].unique()[:_EPISODES] for group in chosen]))]


def episode_records(batch: TensorDict, tokenizer: Any = None) -> list[Record]:
    """A record for each episode, with long columns shortened. With a tokenizer, the first 64 have their calls."""
    own = {key[0]: column(batch, key) for key, leaf in leaves(batch).items() if not isinstance(leaf, torch.Tensor)}
    roles = own.get("role")
    own = {name: values for name, values in own.items() if name not in _OF_A_ROW}
    numbers = _numbers(batch)
    rewards = {name: values.tolist() for name, values in batch.get("rewards", {}).items()}
    trees = None if tokenizer is None else CallTrees(batch, tokenizer)
    records: list[Record] = []
    for rows in _rows_by(numbers["episode"]).values():
        i = rows[0]
        record = {name: values[i] for name, values in (numbers | own).items() if name in RESERVED}
        record["rewards"] = {name: values[i] for name, values in rewards.items()}
        record["columns"] = {name: _cell(values[i]) for name, values in own.items() if name not in RESERVED}
        if roles and any(roles[row] for row in rows):
            record["roles"] = {
                roles[row] or "": {"reward": numbers["reward"][row], "rewards": _scores(rewards, row)} for row in rows
            }
            if len(last := {roles[row]: row for row in rows}) > 1 and "turns" in own:
                record["turns"] = [{"name": role} | x for role, row in last.items() for x in own["turns"][row]]
        if trees and len(records) < EPISODES_WITH_CALLS:
            record |= trees.describe(rows)
        records.append(record)
    return records


def add_outcomes(records: list[Record], batch: TensorDict) -> None:
    """Give each record, and each of its roles, what training made of it, from the whole ``batch`` afterwards."""
    if not records:
        return
    groups, episodes, rewards = _numbers(batch).values()
    named = batch.get("role", None) is not None
    roles = [role or "" for role in column(batch, "role")] if named else [""] * len(batch)
    in_group, in_episode = _rows_by(zip(groups, roles, strict=True)), _rows_by(zip(episodes, roles, strict=True))
    advantages, sampled = batch.get(("tokens", "advantage"), None), batch["tokens", "sampled"]

    def outcome(record: Record, role: str) -> Record:
        if not (rows := in_episode[record["episode"], role]):  # The loop has numbered the episodes anew.
            return {}
        siblings = {episodes[row]: rewards[row] for row in in_group[groups[rows[0]], role]}
        found: Record = {"reward": rewards[rows[0]], "group_size": len(siblings)}
        if scored := [x for x in siblings.values() if not math.isnan(x)]:
            found |= {"group_mean": statistics.fmean(scored), "group_min": min(scored), "group_max": max(scored)}
        if advantages is not None:
            found["advantage"] = float(advantages[rows][sampled[rows]].mean())
        return {name: round(value, 6) for name, value in found.items()}

    for record in records:
        record["step_episodes"] = len(set(episodes))
        for role, part in record.get("roles", {"": record}).items():
            part["training"] = outcome(record, role)


def _numbers(batch: TensorDict) -> dict[str, list[Any]]:
    """Each row's ids, which are the same for all the roles of an episode, and its reward."""
    return {key: (batch[key] % ROLE_STRIDE).tolist() for key in ("group", "episode")} | {
        "reward": column(batch, "reward")
    }


def _scores(rewards: dict[str, list[float]], row: int) -> dict[str, float]:
    return {name: values[row] for name, values in rewards.items() if not math.isnan(values[row])}


def _rows_by(keys: Any) -> dict[Any, list[int]]:
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return rows


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_shortened(item) for item in value[:256]]
    return cut(value, MOST_CHARACTERS) if isinstance(value, str) else value


def _cell(value: Any) -> Any:
    """A long value of any type becomes the two ends of its text. The data file has all of it."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)
    return value if len(text) <= _COLUMN_CHARACTERS else cut(text, _COLUMN_CHARACTERS)
