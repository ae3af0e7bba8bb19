"""reasoning-gym's generated problems, with their own graders."""

from __future__ import annotations

import hashlib
import inspect
import random
import re
from collections.abc import Sequence
from typing import Any

from rlkit.errors import InputError, import_extra
from rlkit.rewards.text import replies
from rlkit.tasks.rows import Row
from rlkit.tasks.splits import as_tasks, generate
from rlkit.tasks.tasks import Tasks

_INDICES = 2**30
# SymPy's parsers end in eval too. An eval of the dataset's own entry is harmless.
_RUNS_THE_ANSWER = re.compile(r"\b(?:eval|exec|parse_expr|sympify)\((?!entry\b)")


def reasoning_gym_tasks(
    split: str = "train",
    seed: int = 0,
    *,
    dataset: str = "chain_sum",
    size: int = 2000,
    partial_credit: bool = False,
    allow_eval: bool = False,
    **config: Any,
) -> Tasks:
    """Problems of one reasoning-gym dataset, split by their text. The last ``<answer>`` of a reply is graded.

    Args:
        partial_credit: Pass on scores below 1. They are 0 by default, as many pay for a list of candidates.
        allow_eval: Accept a dataset whose grader runs the model's answer as Python, outside any sandbox.
        config: The dataset's own settings.
    """
    gym, prompting = (import_extra(name, "reasoning-gym") for name in ("reasoning_gym", "reasoning_gym.utils"))
    try:
        problems = gym.create_dataset(dataset, seed=0, size=_INDICES, **config)
    except (AssertionError, TypeError, ValueError) as error:
        raise InputError(f"reasoning-gym cannot make {dataset}: {error}. Check its name and settings.") from error
    if not allow_eval and _RUNS_THE_ANSWER.search(inspect.getsource(problems.score_answer)):
        raise InputError(
            f"The grader of reasoning-gym's {dataset} runs the model's answer as Python, outside any sandbox. "
            "Choose another dataset, or pass allow_eval=True on a machine that you can afford to lose."
        )
    drawn: dict[str, Any] = {}

    def sample(rng: random.Random) -> tuple[Any, Row]:
        entry = problems[rng.randrange(_INDICES)]
        # An entry holds arbitrary objects, so the row names it and the reward keeps it.
        name = hashlib.sha256(entry["question"].encode()).hexdigest()[:16]
        entry = drawn.setdefault(name, entry)
        return name, {"prompt": entry["question"], "answer": entry["answer"], "entry": name}

    rows = generate(sample, split, seed, size)
    entries = {row["entry"]: drawn[row["entry"]] for row in rows}
    extract_answer = prompting.extract_answer

    def reasoning_gym_score(completions: Sequence[Any], entry: Sequence[str]) -> list[float]:
        scores = []
        for reply, name in zip(replies(completions), entry, strict=True):
            answer = extract_answer(reply)
            score = float(problems.score_answer(answer, entries[name])) if answer else 0.0
            scores.append(score if partial_credit else float(score >= 1))
        return scores

    system_prompt = prompting.SYSTEM_PROMPTS["simple"]
    return as_tasks(rows, split, seed, rewards=[reasoning_gym_score], system_prompt=system_prompt)
