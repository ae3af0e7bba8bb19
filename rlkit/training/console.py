"""What a run shows in the terminal."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tqdm.auto import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from rlkit import ranks

_SHOW_EVERY = 10


@contextlib.contextmanager
def progress_bar(done: int, total: int) -> Iterator[Any]:
    bar = tqdm(initial=done, total=total, unit="step", dynamic_ncols=True, disable=not ranks.first())
    with logging_redirect_tqdm(), bar:
        yield bar


def show_step(bar: Any, metrics: Mapping[str, float], episodes: Sequence[Mapping[str, Any]]) -> None:
    """Move the bar on and, now and then, print a few completions."""
    headline = "reward" if "reward" in metrics else "loss"
    shown = {headline: f"{metrics.get(headline, float('nan')):.3f}", "tokens/s": f"{metrics['tokens_per_second']:.0f}"}
    bar.set_postfix(shown, refresh=False)
    bar.update()
    if episodes and (bar.n == 1 or bar.n % _SHOW_EVERY == 0):
        prompt = episodes[0].get("prompt") or ""
        lines = [f"Step {bar.n}: {_one_line(prompt if isinstance(prompt, str) else prompt[-1]['content'])}"]
        siblings = [episode for episode in episodes if episode["group"] == episodes[0]["group"]]
        say("\n".join(lines + [f"  {x['reward']:6.2f}  {_one_line(x.get('completion', ''))}" for x in siblings[:3]]))


def show_evaluation(step: int | None, metrics: Mapping[str, float]) -> None:
    """``step`` is ``None`` where nothing is being trained."""
    if "reward_low" in metrics:
        interval = f"{metrics['reward_low']:.3f} to {metrics['reward_high']:.3f}"
        figures = f"reward {metrics['reward']:.3f} (95% interval {interval}, {metrics['prompts']} prompts)"
        if "loss" in metrics:
            figures += f", loss {metrics['loss']:.4g}"
        if math.isclose(metrics.get("pass@1", math.nan), metrics["reward"]):  # The rewards are 0 or 1.
            figures = f"accuracy {metrics['pass@1']:.1%}, {figures}"
    else:
        figures = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
    when = "" if step is None else f", after step {step}" if step else ", before training"
    say(f"Held out{when}: {figures}")


def say(text: str) -> None:
    if ranks.first():
        tqdm.write(text)


def _one_line(text: object) -> str:
    """As a literal, so that a model's escape sequences do not reach the terminal."""
    text = str(text)
    return repr(text if len(text) <= 160 else f"{text[:80]} ... {text[-75:]}")
