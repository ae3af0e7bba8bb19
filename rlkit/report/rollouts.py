"""As many of a run's episodes as fit in the page, in their groups."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from rlkit.report.episodes import read_episode, read_messages
from rlkit.report.logs import Log, Record, as_text, number_or_none
from rlkit.report.thinning import spread

_STEP = re.compile(rb'\{"step": (\d{1,15}),')
_MOST_EPISODES_A_STEP = 512


class Line(NamedTuple):
    log: Log
    number: int
    offset: int
    size: int


Index = dict[float, list[Line]]
"""Where the episodes of each step are."""


def index_training(log: Log) -> Index:
    """The file can hold gigabytes, so a line that starts with its step is not parsed until it is chosen."""
    index: Index = {}
    previous = None
    for number, offset, line in log.lines():
        if line.endswith(b"\n") and (match := _STEP.match(line)):
            step = int(match[1])
        elif record := log.parse(number, line):
            step = record["step"]
        else:
            continue
        if step != previous:  # A step that comes again was done again.
            index[step], previous = [], step
        index[step].append(Line(log, number, offset, len(line)))
    return index


def index_evaluations(logs: Mapping[int, Log]) -> Index:
    return {step: [Line(log, n, offset, len(line)) for n, offset, line in log.lines()] for step, log in logs.items()}


def read_groups(index: Index, budget: int, hide: Callable[[Any], Any]) -> tuple[list[Record], str]:
    """The groups of evenly spread steps, from at most ``budget`` bytes, and what was left out, if anything.

    ``hide`` removes secrets.
    """
    chosen: Index = {}
    left = budget
    for step in spread(sorted(index)):
        room, lines = budget // min(len(index), 4), []
        for line in index[step][:_MOST_EPISODES_A_STEP]:
            if line.size <= room:
                room -= line.size
                lines.append(line)
        if (left := left - sum(line.size for line in lines)) < 0:
            break
        if lines:
            chosen[step] = lines
    groups = [group for step in sorted(chosen) for group in _groups(step, chosen[step], hide)]
    kept, total = (sum(map(len, lines.values())) for lines in (chosen, index))
    thinned = f"{kept:,} of {total:,} episodes, from {len(chosen):,} of {len(index):,} steps" if kept < total else ""
    return groups, thinned


def _groups(step: float, lines: list[Line], hide: Callable[[Any], Any]) -> Iterable[Record]:
    groups: dict[str, Record] = {}
    with lines[0].log.path.open("rb") as file:
        for log, number, offset, size in lines:
            file.seek(offset)
            if record := log.parse(number, file.read(size), needs_step=False):
                prompt, episode = read_messages(record.get("prompt"), ""), read_episode(record, hide)
                new = {"step": step, "task": as_text(record.get("task") or ""), "prompt": prompt, "episodes": []}
                group = groups.setdefault(as_text(record.get("group")), new | {"rendered": ""})
                group["step_episodes"] = number_or_none(record.get("step_episodes"))
                # An env can give each episode a prompt of its own.
                episode["prompt"] = [] if prompt == group["prompt"] else prompt
                # The later episodes refer to the rendered prompt of the first, which the page shows above them all.
                if not group["episodes"] and episode["calls"] and not (first := episode["calls"][0])["shared"]:
                    group["rendered"] = first["input"]
                    first |= {"base": 0, "shared": len(first["input"]), "input": ""}
                group["episodes"].append(episode)
    return hide(list(groups.values()))
