"""What a batch says about itself, under TRL's names. An episode counts once."""

from __future__ import annotations

import math

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.data import column, episode_tokens, first_rows, group_rewards

_STOP_REASONS = ("stop", "length", "max_turns", "timeout", "error")
"""Logged at every step: a curve without its zeros would seem to stay up."""


def batch_metrics(batch: TensorDict) -> dict[str, float]:
    """Rewards, lengths, stop reasons, and what envs and rewards have logged."""
    first = first_rows(batch)
    lengths = episode_tokens(batch)[first].double()
    metrics = _lengths(lengths, "length")
    if batch.get("stop_reason", None) is None:  # Stored conversations were neither sampled nor scored.
        return metrics
    reasons = [reason for reason, counted in zip(column(batch, "stop_reason"), first.tolist(), strict=True) if counted]
    metrics |= _lengths(lengths[torch.tensor([reason == "stop" for reason in reasons])], "terminated_length")
    metrics["completions/clipped_ratio"] = reasons.count("length") / len(reasons)
    metrics |= {
        f"stop_reason/{name}": reasons.count(name) / len(reasons) for name in sorted({*_STOP_REASONS, *reasons})
    }

    reward, flat = batch["reward"][first].double(), [len(set(x)) < 2 for x in group_rewards(batch).values()]
    metrics |= {"reward": _mean(reward), "reward_std": _std(reward), "frac_reward_zero_std": sum(flat) / len(flat)}
    metrics["frac_reward_missing"] = float(reward.isnan().double().mean())
    for name, values in batch.get("rewards", {}).items():
        metrics |= {f"rewards/{name}/mean": _mean(values[first]), f"rewards/{name}/std": _std(values[first])}
    if batch.get("task", None) is not None:
        tasks = column(batch, "task")
        for name in sorted(set(tasks) - {None}):
            own = torch.tensor([task == name for task in tasks])[first]
            metrics |= {f"tasks/{name}/reward": _mean(reward[own]), f"tasks/{name}/share": _mean(own)}
    return {name: _mean(values[first]) for name, values in batch.get("metrics", {}).items()} | metrics


def _lengths(lengths: Tensor, name: str) -> dict[str, float]:
    values = (lengths.mean(), lengths.min(), lengths.max()) if len(lengths) else (torch.zeros(()),) * 3
    return {f"completions/{kind}_{name}": float(x) for kind, x in zip(("mean", "min", "max"), values, strict=True)}


def _mean(values: Tensor) -> float:
    return float(values.double().nanmean())


def _std(values: Tensor) -> float:
    known = values[~values.isnan()].double()
    return float(known.std()) if len(known) > 1 else math.nan
