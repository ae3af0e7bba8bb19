"""What a run shows in the terminal."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tqdm.auto import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from rlkit.distributed import ranks
from rlkit.rewards.text import message_text

_SHOW_EVERY = 10


class _Forgiving:
    """An output stream whose failures are not errors."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    # tqdm compares streams, to clear its bar before other output.
    def __eq__(self, other: object) -> bool:
        return other is self or other == self._stream

    def __hash__(self) -> int:
        return hash(self._stream)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, call: Callable[..., Any], *args: Any) -> None:
        try:
            call(*args)
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):  # For good. Later writes, and the flush at exit, go nowhere.
                with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
                    os.dup2(nowhere.fileno(), self._stream.fileno())


@contextlib.contextmanager
def forgiving_output() -> Iterator[None]:
    """A closed terminal, or a ``tee`` that Ctrl-C has ended, cannot make a ``print`` fail in the middle of a step."""
    out, err = (stream and _Forgiving(stream) for stream in (sys.stdout, sys.stderr))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):  # type: ignore[type-var]
        try:
            yield
        finally:
            for stream in filter(None, (out, err)):
                stream.flush()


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
        asked = prompt if isinstance(prompt, str) else message_text(prompt[-1])
        lines = [f"Step {bar.n}: {_one_line(asked)}"]
        siblings = [episode for episode in episodes if episode["group"] == episodes[0]["group"]]
        say("\n".join(lines + [f"  {x['reward']:6.2f}  {_one_line(x.get('completion', ''))}" for x in siblings[:3]]))


def show_evaluation(step: int | None, metrics: Mapping[str, float]) -> None:
    """``step`` is ``None`` where nothing is being trained."""
    own: dict[str, float] = {}
    sets: dict[str, dict[str, float]] = {}
    for key, value in metrics.items():
        match = re.fullmatch("sets/([^/]+)/(.+)", key)
        (sets.setdefault(match[1], {}) if match else own)[match[2] if match else key] = value
    when = "" if step is None else f", after step {step}" if step else ", before training"
    if sets:
        means = ", ".join(f"{name} {own[name]:.4g}" for name in ("reward", "loss") if name in own)
        lines = [f"  {name}: {_figures(values)}" for name, values in sets.items()]
        say("\n".join([f"Held out{when}: {means} (the mean over the sets)", *lines]))
    else:
        say(f"Held out{when}: {_figures(own)}")


def say(text: str) -> None:
    if ranks.first():
        tqdm.write(text)


def _figures(metrics: Mapping[str, float]) -> str:
    if "reward_low" not in metrics:
        return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
    figures, gaps, size = [], [], round(metrics.get("episodes", 0) / metrics["prompts"])
    for name in (key.removesuffix("/missing") for key in metrics if re.fullmatch("rewards/.+/missing", key)):
        label = name.removeprefix("rewards/")
        if f"{name}/accuracy" in metrics:
            best_of = f" (pass@{size} {metrics[f'{name}/pass@{size}']:.1%})" if size > 1 else ""
            figures.append(f"{label} accuracy {metrics[f'{name}/accuracy']:.1%}{best_of}")
        if metrics[f"{name}/missing"]:
            gaps.append(label)
    interval = f"{metrics['reward_low']:.3f} to {metrics['reward_high']:.3f}"
    figures.append(f"reward {metrics['reward']:.3f} (95% interval {interval}, {metrics['prompts']} prompts)")
    if "loss" in metrics:
        figures.append(f"loss {metrics['loss']:.4g}")
    text = ", ".join(figures)
    if metrics.get("unscored"):
        text += f". {metrics['unscored']} of {metrics['episodes']} episodes were not scored by {' or '.join(gaps)}"
        text += ", and count as failed"
    if skipped := metrics.get("prompts/skipped"):
        text += f". {skipped:.0f} more prompts were too long, and are left out"
    return text


def _one_line(text: object) -> str:
    """As a literal, so that a model's escape sequences do not reach the terminal."""
    text = str(text)
    return repr(text if len(text) <= 160 else f"{text[:80]} ... {text[-75:]}")
