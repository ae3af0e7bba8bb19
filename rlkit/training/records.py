"""Episodes as JSON, for people to read."""

from __future__ import annotations

import json
from typing import Any

import torch
from tensordict import TensorDict

from rlkit.data import column, group_rewards
from rlkit.data.batch import RESERVED, leaves

_EPISODES, _TOKENS, _CHARACTERS, _COLUMN_CHARACTERS = 8, 1024, 8192, 1024


def rows_to_show(batch: TensorDict) -> TensorDict:
    """Up to 8 episodes of each of 2 groups: the first group and the first other one with spread."""
    rewards = group_rewards(batch)
    first, *others = sorted(rewards)
    chosen = [first, *sorted(others, key=lambda group: len(set(rewards[group])) < 2)[:1]]
    episodes = torch.cat([batch["episode"][batch["group"] == group].unique()[:_EPISODES] for group in chosen])
    return batch[torch.isin(batch["episode"], episodes)]


def episode_records(batch: TensorDict, tokenizer: Any = None) -> list[dict[str, Any]]:
    """A record for each episode, with long columns shortened.

    With a tokenizer, all long texts are shortened and the sampled tokens are listed.
    """
    own = {key[0]: column(batch, key) for key, leaf in leaves(batch).items() if not isinstance(leaf, torch.Tensor)}
    numbers = {key: column(batch, key) for key in ("group", "episode", "reward")}
    rewards = {name: values.tolist() for name, values in batch.get("rewards", {}).items()}
    records: dict[int, dict[str, Any]] = {}
    for i, episode in enumerate(numbers["episode"]):
        if episode not in records:
            record = {name: values[i] for name, values in (numbers | own).items() if name in RESERVED}
            record["rewards"] = {name: values[i] for name, values in rewards.items()}
            record["columns"] = {name: _cell(values[i]) for name, values in own.items() if name not in RESERVED}
            records[episode] = record if tokenizer is None else _shortened(record) | {"tokens": [], "log_probs": []}
        if tokenizer is not None and batch.get(("tokens", "engine_log_prob"), None) is not None:
            record, sampled = records[episode], batch["tokens", "sampled"][i]
            room = _TOKENS - len(record["tokens"])
            record["tokens"] += [tokenizer.decode([x]) for x in batch["tokens", "id"][i, sampled][:room].tolist()]
            record["log_probs"] += [round(x, 3) for x in batch["tokens", "engine_log_prob"][i, sampled][:room].tolist()]
    return list(records.values())


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_shortened(item) for item in value[:256]]
    return _cut(value, _CHARACTERS) if isinstance(value, str) else value


def _cell(value: Any) -> Any:
    """A long value of any type becomes the two ends of its text. The data file has all of it."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)
    return value if len(text) <= _COLUMN_CHARACTERS else _cut(text, _COLUMN_CHARACTERS)


def _cut(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [{len(text) - most} characters left out] {text[-most // 2 :]}"
