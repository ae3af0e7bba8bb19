"""Draws tokens by inverting the cumulative distribution, so that a row's draw depends on its own stream alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlkit.engines.engine import Stream, Top
from rlkit.models.forward.truncation import least_kept

_BLOCK = 128


class Counts(NamedTuple):
    """How many of the likeliest tokens a top-p or top-k ``cut`` has to look at, and how many are reported; or 0."""

    cut: int
    top: int


Drawn = tuple[Tensor, Tensor, Tensor]
"""Each row's token, its log-prob, and ``[rows, 2, k]``: the likeliest ids and their log-probs."""
NewTokens = tuple[Stream, list[int], list[float], Sequence[Top]]


def settings_of(streams: Sequence[Stream], steps: int) -> tuple[Tensor, Counts]:
    """``[3 + steps, rows]``: temperature, top-p, top-k and the next uniforms. Also the counts that ``draw`` needs."""
    table = np.empty((len(streams), 3 + steps))
    cut = 0
    for row, stream in zip(table, streams, strict=True):
        sampling, done = stream.request.sampling, len(stream.generation.ids)
        row[:3] = sampling.temperature, sampling.top_p, sampling.top_k or math.inf
        row[3:] = stream.uniforms[done : done + steps]
        if sampling.top_k or sampling.top_p < 1:
            cut = max(cut, sampling.top_k or 2**31)
    return torch.from_numpy(table.T), Counts(cut, max(stream.request.sampling.top_log_probs for stream in streams))


def place_of_draws(device: torch.device) -> torch.device:
    """Where ``draw`` takes its settings and gives its results. Apple's GPU has no float64, so the host adds for it."""
    return torch.device("cpu") if device.type == "mps" else device


def draw(logits: Tensor, settings: Tensor, counts: Counts) -> Drawn:
    """One token for each row, and its log-prob. Never waits for a CUDA device.

    Args:
        logits: ``[rows, vocabulary]`` in fp32. Overwritten.
        settings: ``[4, rows]`` in fp64, at ``place_of_draws``: temperature, top-p, top-k and a uniform number.
        counts: From ``settings_of``.
    """
    (temperature, top_p, top_k), uniform = settings[:3, :, None].float().to(logits.device), settings[3, :, None]
    weights = logits.sub_(logits.amax(1, keepdim=True)).div_(temperature.clamp(min=1e-30)).exp_()
    if counts.cut:
        weights *= weights >= least_kept(weights, top_p, top_k, min(counts.cut, weights.shape[1]))
    top = weights.new_empty(len(weights), 2, 0)
    if counts.top:
        values, ids = weights.topk(counts.top)
        top = torch.stack([ids.float(), (values / weights.sum(1, keepdim=True)).log()], 1)
    if weights.shape[1] % _BLOCK:
        weights = F.pad(weights, (0, -weights.shape[1] % _BLOCK))
    # A block first, then a token in it: two short sums in fp64 in the place of one long one.
    blocks = weights.view(len(weights), -1, _BLOCK)
    sums = blocks.sum(2).to(uniform.device)
    block, rest, total = _invert(sums, uniform)
    inside = blocks.gather(1, block.to(blocks.device)[:, :, None].expand(-1, 1, _BLOCK))[:, 0].to(uniform.device)
    offset, _, _ = _invert(inside, rest)
    log_prob = (inside.gather(1, offset) / total).log()
    return (block * _BLOCK + offset).clamp(max=logits.shape[1] - 1)[:, 0], log_prob[:, 0].float(), top


def _invert(weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The entry that ``uniform`` falls in, how far into it, and the sum of the weights."""
    ends = weights.cumsum(1, dtype=torch.float64)
    target = uniform.clamp(0, 1 - 1e-12) * ends[:, -1:]
    entry = torch.searchsorted(ends, target, right=True).clamp(max=weights.shape[1] - 1)
    return entry, 1 - (ends.gather(1, entry) - target) / weights.gather(1, entry), ends[:, -1:]
