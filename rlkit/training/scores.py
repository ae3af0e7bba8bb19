"""Held-out episodes as numbers: mean rewards with intervals, and each reward's accuracy and pass@k."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.data import ROLE_STRIDE, first_rows
from rlkit.envs import Task

_Z = statistics.NormalDist().inv_cdf(0.975)
_ENV, _AGENT = "env", "agent"

Ranges = dict[str, tuple[float, float]]
"""The lowest and the highest value of each reward, by its name. Each range holds 0."""


@dataclass
class _Prompt:
    """The episodes of one task. ``rewards`` has only those that apply to it; NaN is not scored."""

    task: Task
    weights: dict[str, float]
    totals: list[float]
    rewards: dict[str, list[float]]


def held_out_scores(tasks: Sequence[Task], batch: TensorDict, size: int, ranges: Ranges) -> dict[str, float]:
    """The metrics of ``size`` episodes of each task, of which ``batch`` lacks those that never started.

    A missing reward counts as the worst value in its range, so failing raises no score. ``ranges`` is widened by the
    batch's values.
    """
    if not (prompts := [prompt for prompt in _prompts(tasks, batch, size) if prompt.rewards]):
        return {"prompts": len(tasks)}
    for prompt in prompts:
        for name, values in prompt.rewards.items():
            known = [*ranges.get(name, (0.0,)), *(value for value in values if not math.isnan(value))]
            ranges[name] = min(known), max(known)

    unscored, missing = 0, defaultdict[str, int](int)
    totals_by_source, by_reward = defaultdict(list), defaultdict(list)
    for prompt in prompts:
        gaps = {i for i, total in enumerate(prompt.totals) if math.isnan(total)}
        for name, values in prompt.rewards.items():
            for i in (i for i, value in enumerate(values) if math.isnan(value)):
                gaps.add(i)
                missing[name] += 1
                values[i] = ranges[name][prompt.weights[name] < 0]
            by_reward[name].append(values)
        for i in gaps:  # In training, a gap takes the mean of its group.
            prompt.totals[i] = sum(prompt.weights[name] * values[i] for name, values in prompt.rewards.items())
        unscored += len(gaps)
        totals_by_source[prompt.task.name].append(statistics.fmean(prompt.totals))

    totals = [prompt.totals for prompt in prompts]
    metrics = _mean_with_interval("reward", totals) | {"reward_std": _std(totals), "prompts": len(prompts)}
    metrics |= {"episodes": size * len(prompts), "unscored": unscored}
    metrics["frac_reward_missing"] = unscored / metrics["episodes"]
    metrics |= {f"tasks/{name}/reward": statistics.fmean(x) for name, x in totals_by_source.items() if name is not None}
    for name, groups in by_reward.items():
        own = {"mean": statistics.fmean(map(statistics.fmean, groups)), "std": _std(groups), **_pass_rates(groups)}
        own["missing"] = missing[name] / (size * len(groups))
        if (seen := {value for values in groups for value in values}) <= {0, 1} or seen <= {-1, 1}:
            own |= _mean_with_interval("accuracy", [[float(value == 1) for value in values] for values in groups])
        metrics |= {f"rewards/{name}/{key}": value for key, value in own.items()}
    if all(len(prompt.rewards) == 1 for prompt in prompts):  # A sum of rewards does not say whether an episode passed.
        metrics |= _pass_rates([values for prompt in prompts for values in prompt.rewards.values()])
    return metrics


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold one that passed (Chen et al., 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def interval(values: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the mean: Wilson's for values of 0 and 1, which stays honest at 0% and 100%; else normal."""
    count, mean = len(values), statistics.fmean(values)
    if set(values) <= {0.0, 1.0}:
        shrink = 1 + _Z**2 / count
        centre = (mean + _Z**2 / (2 * count)) / shrink
        half = _Z * math.sqrt(mean * (1 - mean) / count + _Z**2 / (4 * count**2)) / shrink
        return max(0.0, centre - half), min(1.0, centre + half)
    half = _Z * statistics.stdev(values) / math.sqrt(count) if count > 1 else math.nan
    return mean - half, mean + half


def _prompts(tasks: Sequence[Task], batch: TensorDict, size: int) -> list[_Prompt]:
    groups, totals, rewards = _episodes(batch, {name for task in tasks if task.rubric for name in task.rubric.weights})
    episodes = defaultdict(list)
    for i, group in enumerate(groups):
        episodes[group].append(i)

    def of(task: Task, values: list[float] | None) -> list[float]:
        found = [values[i] for i in episodes[task.id]] if values else []
        return found + [math.nan] * (size - len(found))

    # Beside reward functions, an env or an agent need not give rewards of its own.
    given = {
        (task.name, name) for task in tasks for name in rewards if not all(map(math.isnan, of(task, rewards[name])))
    }
    prompts = []
    for task in tasks:
        weights = dict(task.rubric.weights) if task.rubric is not None else {}
        own = [name for name in rewards if (task.name, name) in given and name not in weights]
        if task.env is None and task.agent is None:
            own = []
        elif not (own or weights):
            own = [_ENV if task.agent is None else _AGENT]
        weights |= dict.fromkeys(own, 1.0)
        prompt = _Prompt(task, weights, of(task, totals), {name: of(task, rewards.get(name)) for name in weights})
        for name, i in itertools.product(own, range(size)):
            if math.isnan(prompt.rewards[name][i]) and not math.isnan(prompt.totals[i]):
                prompt.rewards[name][i] = 0.0
                if task.agent is not None:  # In training, the gap may have taken the mean of its group.
                    alone = sum(weights[each] * values[i] for each, values in prompt.rewards.items())
                    prompt.totals[i] = min(prompt.totals[i], alone)
        prompts.append(prompt)
    return prompts


def _episodes(batch: TensorDict, functions: set[str]) -> tuple[list[int], list[float], dict[str, list[float]]]:
    """The task, the total and the named rewards of each episode. One with roles has the mean over them.

    What an agent gave a role is then one reward, ``agent``: an episode need not have every role.
    """
    first = first_rows(batch)
    rewards = {name: values[first] for name, values in batch.get("rewards", {}).items()}
    if batch.get("role", None) is not None and (own := sorted(rewards.keys() - functions - {_ENV})):
        parts = torch.stack([rewards.pop(name) for name in own])
        rewards[_AGENT] = parts.nansum(0).where(parts.isfinite().any(0), math.nan)
    episodes, index = (batch["episode"][first] % ROLE_STRIDE).unique(return_inverse=True)
    groups = torch.zeros_like(episodes).scatter(0, index, batch["group"][first] % ROLE_STRIDE)

    def mean(values: Tensor) -> list[float]:
        known = values.isfinite()
        return (
            values.new_full(episodes.shape, math.nan)
            .scatter_reduce(0, index[known], values[known], "mean", include_self=False)
            .tolist()
        )

    return groups.tolist(), mean(batch["reward"][first]), {name: mean(values) for name, values in rewards.items()}


def _mean_with_interval(name: str, groups: Sequence[Sequence[float]]) -> dict[str, float]:
    means = [statistics.fmean(values) for values in groups]
    low, high = interval(means)
    return {name: statistics.fmean(means), f"{name}_low": low, f"{name}_high": high}


def _std(groups: Sequence[Sequence[float]]) -> float:
    values = [value for group in groups for value in group]
    return statistics.stdev(values) if len(values) > 1 else math.nan


def _pass_rates(groups: Sequence[Sequence[float]]) -> dict[str, float]:
    size, passed = len(groups[0]), [sum(value >= 1 for value in values) for values in groups]
    ks = sorted({size, *(2**i for i in range(size.bit_length()))})
    return {f"pass@{k}": statistics.fmean(pass_at_k(size, count, k) for count in passed) for k in ks}
