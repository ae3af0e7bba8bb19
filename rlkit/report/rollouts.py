"""As many of a run's episodes as fit in the page, in the one shape that its script expects."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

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


def read_groups(index: Index, budget: int) -> tuple[list[Record], str]:
    """The groups of evenly spread steps, from at most ``budget`` bytes, and what was left out, if anything."""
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
    groups = [group for step in sorted(chosen) for group in _groups(step, chosen[step])]
    kept, total = (sum(map(len, lines.values())) for lines in (chosen, index))
    thinned = f"{kept:,} of {total:,} episodes, from {len(chosen):,} of {len(index):,} steps" if kept < total else ""
    return groups, thinned


def _groups(step: float, lines: list[Line]) -> Iterable[Record]:
    groups: dict[str, Record] = {}
    with lines[0].log.path.open("rb") as file:
        for log, number, offset, size in lines:
            file.seek(offset)
            if record := log.parse(number, file.read(size), needs_step=False):
                prompt = _messages(record.get("prompt"), "")
                new = {"step": step, "task": as_text(record.get("task") or ""), "prompt": prompt, "episodes": []}
                group, episode = groups.setdefault(as_text(record.get("group")), new), _episode(record)
                # An env can give each episode a prompt of its own.
                episode["prompt"] = [] if prompt == group["prompt"] else prompt
                group["episodes"].append(episode)
    return groups.values()


def _episode(record: Record) -> Record:
    return {
        "reward": number_or_none(record.get("reward")),
        "rewards": [[name, number_or_none(value)] for name, value in _of(dict, record.get("rewards")).items()],
        "columns": [[name, as_text(value)] for name, value in _of(dict, record.get("columns")).items()],
        "stop_reason": as_text(record.get("stop_reason") or ""),
        "turns": _messages(record.get("turns") or record.get("completion"), "assistant"),
        "tokens": [as_text(token) for token in _of(list, record.get("tokens"))],
        "log_probs": [number_or_none(value) for value in _of(list, record.get("log_probs"))],
    }


def _messages(value: Any, role: str) -> list[Record]:
    """Each has a ``role``, a ``text``, and ``extras``: a label and a text for each tool call or other field."""
    messages = []
    for item in value if isinstance(value, list) else [value]:
        message = item if isinstance(item, dict) else {"content": item}
        extras = [
            [label, as_text(message[key])]
            for key, label in (("reasoning_content", "reasoning"), ("tool_call_error", "malformed call"))
            if message.get(key)
        ]
        for call in _of(list, message.get("tool_calls")):
            function = _of(dict, _of(dict, call).get("function", call))
            extras.append(["call", f"{as_text(function.get('name'))}({as_text(function.get('arguments', ''))})"])
        speaker = " ".join(as_text(part) for part in (message.get("role", role), message.get("name")) if part)
        text = "" if message.get("content") is None else as_text(message["content"])
        messages.append({"role": speaker, "text": text, "extras": extras})
    return messages


def _of(kind: type, value: Any) -> Any:
    return value if isinstance(value, kind) else kind()
