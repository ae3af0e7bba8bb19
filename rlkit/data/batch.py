"""The batch: one ``TensorDict`` of shape ``[N]``, a row per token sequence, right-padded.

``docs/batch.md`` lists the keys. Position ``t`` of every field under ``"tokens"`` describes token ``t``.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, is_non_tensor
from torch import Tensor

from rlkit.errors import InputError

Key = str | tuple[str, ...]
Leaves = dict[tuple[str, ...], Any]

TOKEN_TYPES = {"id": np.int64, "sampled": np.bool_, "turn": np.int32, "policy_version": np.int64, "experts": np.int16}
TOKEN_TYPES["engine_top_id"] = np.int32
"""The token fields that are not float32."""
EXPERTS = ("tokens", "experts")
"""``[N, T, routers, k]``: the experts that the engine sent each token to, counted from 1; 0 where it is not known."""
MEDIA = "input_media"
"""The column that has a tuple of ``Media`` for each row with pictures."""
_ID_KEYS = ("group", "episode", "part")
_FLOAT_KEYS = ("temperature", "reward")
_FLOAT_GROUPS = ("rewards", "metrics", "sampling")
RESERVED = frozenset(
    {"tokens", "length", "stop_reason", "completion", "prompt", "turns", "task", "masked", "loss_weight", "priority"}
    | {MEDIA, "role", "untrained", *_ID_KEYS, *_FLOAT_KEYS, *_FLOAT_GROUPS}
)
"""Keys that rlkit writes. A task's column of such a name is kept as ``task_<name>``."""

_WRITERS = {
    "advantage": "Apply GroupAdvantage or GAE to the batch first.",
    "old_log_prob": "Apply OldLogProb to the batch first.",
    "ref_log_prob": "Apply ReferenceLogProb(Reference(policy)) to the batch first.",
    "value": "Apply CriticValue to the batch first.",
    "value_target": "Apply GAE to the batch first.",
}


def from_rows(rows: Sequence[Mapping[str, Any]]) -> TensorDict:
    """Build a batch from plain dicts.

    Each row needs ``{"tokens": {"id": [...], "sampled": [...]}}``, where ``sampled`` is the loss mask.
    Other token fields are floats, except ``turn``, ``policy_version`` and ``experts``. ``episode``
    defaults to the row's number, ``group`` and ``part`` to 0, ``temperature`` to 1, and ``reward`` to NaN.
    ``rewards``, ``metrics`` and ``sampling`` are dicts of floats. Any other key becomes a column of Python values.
    """
    if not rows:
        raise InputError("A batch needs at least one row.")
    lengths = [len(row["tokens"]["id"]) for row in rows]
    fields: dict[str, Any] = {"tokens": {}, "length": torch.tensor(lengths)}
    for name in _union(row["tokens"] for row in rows):
        each = next(row["tokens"][name] for row in rows if name in row["tokens"])[:1]
        padded: np.ndarray = np.zeros((len(rows), max(lengths), *np.shape(each)[1:]), TOKEN_TYPES.get(name, np.float32))
        for i, row in enumerate(rows):
            if name == "experts" and name not in row["tokens"]:
                continue
            values = row["tokens"].get(name, ())
            if len(values) != lengths[i]:
                raise InputError(f'Row {i} has {lengths[i]} tokens but {len(values)} values of "{name}".')
            padded[i, : lengths[i]] = values
        fields["tokens"][name] = torch.from_numpy(padded)
    for name in _ID_KEYS:
        fields[name] = torch.tensor([row.get(name, i if name == "episode" else 0) for i, row in enumerate(rows)])
    fields["temperature"] = _floats(row.get("temperature", 1.0) for row in rows)
    fields["reward"] = _floats(row.get("reward") for row in rows)
    for name in _union(rows):
        if name in _FLOAT_GROUPS:
            groups = [row.get(name, {}) for row in rows]
            if keys := _union(groups):
                fields[name] = {key: _floats(group.get(key) for group in groups) for key in keys}
        elif name not in fields:
            fields[name] = as_column([row.get(name) for row in rows])
    return TensorDict(fields, batch_size=[len(rows)])


def as_column(values: Iterable[Any]) -> NonTensorStack:
    """One Python value per row. A bare list, tuple or array would give every row the whole column."""
    # The stack wraps scalars itself, several times faster.
    return NonTensorStack(*(x if x is None or isinstance(x, str | int | float) else NonTensorData(x) for x in values))


def column(batch: TensorDict, key: Key) -> list[Any]:
    """A per-row key as a plain list."""
    return list(batch.get(key).tolist()) if len(batch) else []


def leaves(batch: TensorDict) -> Leaves:
    """Every tensor and column, by its full key."""
    found: Leaves = {}
    for name, value in batch.items():
        if isinstance(value, Tensor) or is_non_tensor(value):
            found[name,] = value
        else:
            found |= {(name, *key): leaf for key, leaf in leaves(value).items()}
    return found


def cat(batches: Sequence[TensorDict]) -> TensorDict:
    """Join batches of any widths. A column that one lacks is NaN or ``None`` there; token fields must agree.

    The exceptions are ``turn`` and ``experts``, which are 0 in the rows of a batch that lacks them.
    """
    batches = [batch for batch in batches if len(batch)] or batches[:1]
    if len(batches) == 1:
        return batches[0].copy()
    parts = [leaves(batch) for batch in batches]
    check_joinable(parts)
    sizes = [len(batch) for batch in batches]
    width = max(part["tokens", "id"].shape[1] for part in parts)
    joined = TensorDict(batch_size=[sum(sizes)])
    for key in _union(parts):
        example = next(part[key] for part in parts if key in part)
        if not isinstance(example, Tensor):
            lists = (part[key].tolist() if key in part else [None] * n for part, n in zip(parts, sizes, strict=True))
            joined[key] = as_column(value for values in lists for value in values)
            continue
        per_token, floating = key[0] == "tokens", example.is_floating_point()
        shape = (width, *example.shape[2:]) if per_token else example.shape[1:]
        joined[key] = values = example.new_full((sum(sizes), *shape), 0 if per_token or not floating else math.nan)
        for part, target in zip(parts, values.split(sizes), strict=True):
            if key in part:
                (target[:, : part[key].shape[1]] if per_token else target).copy_(part[key])
    return joined


def check_joinable(parts: Sequence[Leaves]) -> None:
    """Raise if only some have a key that ``cat`` cannot fill in."""
    for key in set().union(*parts) - set(parts[0]).intersection(*parts) - {("tokens", "turn"), EXPERTS}:
        leaf = next(part[key] for part in parts if key in part)
        if isinstance(leaf, Tensor) and (key[0] == "tokens" or not leaf.is_floating_point()):
            raise InputError(f"Only some of the batches have {key}. Apply the same transforms to all of them.")


def trim(batch: TensorDict) -> TensorDict:
    """Drop the padding that no row needs. The result shares memory with ``batch``."""
    width = int(batch["length"].max()) if len(batch) else 0
    trimmed = batch.exclude("tokens")
    trimmed["tokens"] = batch["tokens"].apply(lambda field: field[:, :width])
    return trimmed


def require(batch: TensorDict, keys: Iterable[Key], user: str) -> None:
    """Raise unless the batch has ``keys``, naming ``user`` and the transform that writes the missing one."""
    for key in keys:
        if batch.get(key, None) is None:
            shown = repr(key).replace("'", '"')
            raise InputError(f"{user} needs {shown}. {_WRITERS.get(key[-1], 'The batch has no such key.')}")


def validate(batch: TensorDict) -> None:
    """Raise if the batch breaks a rule that transforms and objectives rely on."""
    check_rows(batch)
    check_episodes(batch)


def check_episodes(batch: TensorDict, copies: bool = True) -> None:
    """Raise if two rows claim to be the same part of the same episode, and so would be taken for one episode.

    ``copies`` lets a row stand twice, as it does when two draws from a replay buffer are joined.
    """
    if "part" not in batch.keys():  # noqa: SIM118
        return
    places = list(zip(batch["episode"].tolist(), batch["part"].tolist(), strict=True))
    if len(set(places)) == len(places):
        return
    first: dict[tuple[int, int], int] = {}
    fields = [batch[key] for key in ("group", ("tokens", "id"), ("tokens", "sampled"))]
    for row, (episode, part) in enumerate(places):
        if (earlier := first.setdefault((episode, part), row)) == row:
            continue
        both = f"Rows {earlier} and {row} of the batch are both part {part} of episode {episode}"
        if not all(torch.equal(field[earlier], field[row]) for field in fields):
            raise InputError(
                f"{both}, but differ. Give each episode an id of its own: before you join the batches of two "
                'collectors, add an offset to "group" and "episode" in one.'
            )
        if not copies:
            raise InputError(f"{both}, so its sums would be doubled. Do this step before you repeat or join rows.")


def check_rows(batch: TensorDict) -> None:
    """Raise if a row is invalid in itself."""
    require(batch, [("tokens", "id"), ("tokens", "sampled"), "length", "temperature", *_ID_KEYS], "A batch")
    ids, sampled, length = batch["tokens", "id"], batch["tokens", "sampled"], batch["length"]
    if batch.ndim != 1 or ids.ndim != 2 or ids.dtype != torch.int64 or sampled.dtype != torch.bool:
        raise InputError("A batch has shape [N], with int64 ids and a bool sampled mask of shape [N, T].")
    for name, values in batch["tokens"].items():
        if values.shape[:2] != ids.shape:
            raise InputError(f'("tokens", "{name}") has shape {list(values.shape)}, but the ids {list(ids.shape)}.')
    positions = torch.arange(ids.shape[1], device=ids.device)
    faults = {
        "its length is 0 or more than the batch's width": (length < 1) | (length > ids.shape[1]),
        "padding is marked as sampled": (sampled & (positions >= length[:, None])).any(1),
        "its first token is marked as sampled, but nothing comes before it": sampled[:, :1].any(1),
        "it has a negative token id": (ids < 0).any(1),
    }
    for fault, rows in faults.items():
        if rows.any():
            raise InputError(f"Row {int(rows.nonzero()[0])} of the batch is invalid: {fault}.")


def _union(mappings: Iterable[Mapping[Any, Any]]) -> list[Any]:
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))


def _floats(values: Iterable[float | None]) -> Tensor:
    return torch.tensor([math.nan if value is None else value for value in values], dtype=torch.float32)
