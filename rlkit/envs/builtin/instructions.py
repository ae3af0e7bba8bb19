"""Instruction following, with constraints that a program can check."""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rlkit.errors import InputError
from rlkit.rewards.text import replies
from rlkit.tasks.rows import Row
from rlkit.tasks.splits import as_tasks, generate
from rlkit.tasks.tasks import Tasks

_TOPICS = (
    *("rivers", "trains", "bread", "music", "winter", "gardens", "bridges", "bees", "libraries", "chess"),
    *("coffee", "mountains", "bicycles", "clocks", "forests", "rain", "maps", "whales", "deserts", "stars"),
)
_REQUESTS = ("Write about {}.", "Tell me something about {}.", "Describe {}.")
_MIN_DISTINCT_WORDS = 5


def _words(text: str) -> list[str]:
    return re.findall(r"\w+(?:['’]\w+)*", text.lower())


@dataclass(frozen=True)
class _Constraint:
    """Constraints of one family may contradict each other, so a task has at most one from each."""

    family: str
    wording: str
    holds: Callable[[str, str], bool]
    values: tuple[str, ...] = ("",)


_CONSTRAINTS = {
    "max_words": _Constraint(
        "length", "Use at most {} words.", lambda text, n: len(_words(text)) <= int(n), ("15", "20", "30", "40")
    ),
    "min_words": _Constraint(
        "length", "Use at least {} words.", lambda text, n: len(_words(text)) >= int(n), ("20", "30", "40")
    ),
    "lowercase": _Constraint("case", "Use no capital letters.", lambda text, _: text.islower()),
    "uppercase": _Constraint("case", "Use only capital letters.", lambda text, _: text.isupper()),
    "include": _Constraint(
        "word", 'Use the word "{}".', lambda text, word: word in _words(text), ("quiet", "old", "bright", "never")
    ),
    "exclude": _Constraint(
        "word", 'Do not use the word "{}".', lambda text, word: word not in _words(text), ("the", "and", "of", "is")
    ),
    "no_commas": _Constraint("commas", "Use no commas.", lambda text, _: "," not in text),
    "ending": _Constraint(
        "layout",
        'End with "{}"',
        lambda text, phrase: text.lower().endswith(phrase.lower()),
        ("Thank you.", "Any questions?", "That was all."),
    ),
    "bullets": _Constraint(
        "layout",
        'Write exactly {} bullet points, each on a line that starts with "- ".',
        lambda text, n: len(re.findall(r"^ *- +\S", text, re.MULTILINE)) == int(n),
        ("2", "3", "4"),
    ),
}


def follows_instructions(
    completions: Sequence[Any], topic: Sequence[str], constraints: Sequence[Sequence[str]], stop_reason: Sequence[str]
) -> list[float]:
    """1 if a finished reply keeps every constraint (``"name:value"``), else 0.

    Saying nothing keeps most constraints, so the reply must also name its topic and not be a few words repeated.
    """
    scores = []
    for reply, subject, rules, reason in zip(replies(completions), topic, constraints, stop_reason, strict=True):
        words = _words(reply)
        varied = len(set(words)) >= max(_MIN_DISTINCT_WORDS, len(words) / 4)
        on_topic = any(word.startswith(subject.removesuffix("s").removesuffix("ie")) for word in words)
        pairs = (rule.split(":", 1) for rule in rules)
        kept = all(_CONSTRAINTS[name].holds(reply.strip(), value) for name, value in pairs)
        scores.append(float(reason == "stop" and varied and on_topic and kept))
    return scores


def instructions(split: str = "train", seed: int = 0, *, size: int = 5000, count: int = 2) -> Tasks:
    """Short writing tasks, each with ``count`` constraints."""
    families = sorted({constraint.family for constraint in _CONSTRAINTS.values()})
    if not 1 <= count <= len(families):
        raise InputError(f"The instructions task takes a count of 1 to {len(families)} constraints, not {count}.")

    def sample(rng: random.Random) -> tuple[Any, Row]:
        topic, rules = rng.choice(_TOPICS), []
        sentences = [rng.choice(_REQUESTS).format(topic)]
        for family in rng.sample(families, count):
            name = rng.choice([name for name, constraint in _CONSTRAINTS.items() if constraint.family == family])
            value = rng.choice(_CONSTRAINTS[name].values)
            rules.append(f"{name}:{value}")
            sentences.append(_CONSTRAINTS[name].wording.format(value))
        return (topic, sorted(rules)), {"prompt": " ".join(sentences), "topic": topic, "constraints": rules}

    return as_tasks(generate(sample, split, seed, size), split, seed, rewards=[follows_instructions])
