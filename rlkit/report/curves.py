"""Metrics as curves of a bounded length."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

from rlkit.report.logs import Record, is_number, number_or_none
from rlkit.report.thinning import spread

MOST_POINTS = 500
_ALWAYS_SHOWN = ("reward", "loss", "grad_norm")
"""Even if they were never finite."""

Curve = dict[str, list[Any]]
"""``step`` and ``value`` and, for a band around them, ``low`` and ``high``. ``None`` is a gap."""


def with_zero_shares(records: Sequence[Record]) -> list[Record]:
    """A stop reason, or a mixture's source, that a step does not name had no episode in it."""
    filled = [dict(record) for record in records]
    for pattern in ("stop_reason/.+", "tasks/.+/share"):
        names = [name for name in _names(records) if re.fullmatch(pattern, name)]
        for record in filled:
            if any(name in record for name in names):
                record |= {name: 0 for name in names if name not in record}
    return filled


def last_values(records: Sequence[Record]) -> dict[str, Record]:
    """Each metric's latest ``value``, and its ``step``. If that is not finite, the step since which it has not been."""
    last: dict[str, Record] = {}
    for record in records:
        for name, value in record.items():
            if is_number(value) or name not in last or last[name]["value"] is not None:
                last[name] = {"step": record["step"], "value": value if is_number(value) else None}
    return last


def steps_per_point(records: Sequence[Record]) -> int:
    return max(1, math.ceil(len(records) / MOST_POINTS))


def training_curves(records: Sequence[Record]) -> dict[str, Curve]:
    """A point that stands for several steps has their mean, and their range as a band: no spike is lost."""
    size = steps_per_point(records)
    curves: dict[str, Curve] = {}
    for start in range(0, len(records), size):
        some = records[start : start + size]
        for name in _names(some):
            logged = [record for record in some if name in record]
            values = [record[name] for record in logged if is_number(record[name])]
            point = {"step": logged[-1]["step"], "value": _mean(values)}
            if size > 1:
                point |= {"low": min(values, default=None), "high": max(values, default=None)}
            curve = curves.setdefault(name, {key: [] for key in point})
            for key, value in point.items():
                curve[key].append(value if key == "step" else _rounded(value))
    return _with_values(curves)


def evaluation_curves(records: Sequence[Record]) -> dict[str, Curve]:
    """``<name>_low`` and ``<name>_high`` are the band of ``<name>``. Intervals do not average, so these are sampled."""
    kept = sorted(itertools.islice(spread(records), MOST_POINTS), key=lambda record: record["step"])
    names, curves = _names(kept), {}
    for name in names:
        columns = {"value": name}
        if f"{name}_low" in names and f"{name}_high" in names:
            columns |= {"low": f"{name}_low", "high": f"{name}_high"}
        logged = [record for record in kept if name in record]
        curves[name] = {"step": [record["step"] for record in logged]} | {
            key: [_rounded(record.get(column)) for record in logged] for key, column in columns.items()
        }
    bounds = {f"{name}_{side}" for name, curve in curves.items() if "low" in curve for side in ("low", "high")}
    return _with_values({name: curve for name, curve in curves.items() if name not in bounds})


def time_parts(records: Sequence[Record]) -> list[dict[str, Any]]:
    """Each ``time/<part>`` and the rest of ``step_time``: its ``name``, its ``mean`` seconds a step, and its curve.

    A part that a step does not log took no time in it. ``time/<part>/<detail>`` and ``time/<worker>_idle`` overlap
    the parts, and are left out.
    """
    names = [name for name in _names(records) if re.fullmatch(r"time/[^/]+(?<!_idle)", name)]
    seconds = []
    for record in records:
        parts = {name: number_or_none(record.get(name)) or 0.0 for name in names}
        rest = (number_or_none(record.get("step_time")) or 0.0) - sum(parts.values())
        parts["time/other"] = parts.get("time/other", 0.0) + (rest if rest > 1e-6 else 0.0)
        seconds.append(parts | {"step": record["step"]})
    return [
        {"name": name.removeprefix("time/"), "mean": mean, "step": curve["step"], "value": curve["value"]}
        for name, curve in training_curves(seconds).items()
        if (mean := _rounded(_mean([record[name] for record in seconds])))
    ]


def _names(records: Sequence[Record]) -> list[str]:
    return [name for name in dict.fromkeys(itertools.chain.from_iterable(records)) if name != "step"]


def _with_values(curves: dict[str, Curve]) -> dict[str, Curve]:
    return {
        name: curve
        for name, curve in curves.items()
        if name in _ALWAYS_SHOWN or any(value is not None for value in curve["value"])
    }


def _mean(values: Sequence[float]) -> float | None:
    return sum(value / len(values) for value in values) if values else None


def _rounded(value: Any) -> float | None:
    return float(f"{value:.6g}") if is_number(value) else None
