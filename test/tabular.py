"""Stand-ins for a policy whose outputs are plain tensors, so that a loss can be worked by hand."""

import torch

from rlkit.data import from_rows
from rlkit.models import Scores


class Given(torch.nn.Module):
    """Its parameters are the log-probs and entropies ``[N, T]`` of one batch."""

    def __init__(self, log_prob, entropy=None):
        super().__init__()
        self.log_prob = torch.nn.Parameter(log_prob.clone())
        self.entropy = torch.nn.Parameter(torch.zeros_like(log_prob) if entropy is None else entropy.clone())

    def forward(self, batch):
        sampled = batch["tokens", "sampled"]
        return Scores(self.log_prob * sampled, self.entropy * sampled, None)


def total(output):
    return sum(value for name, value in output.items() if name.startswith("loss_"))


def row(sampled, tokens=None, **columns):
    """``sampled`` is a string such as ``"-ss-s"``. Each of ``tokens`` has a value for each ``s``."""
    mask = [mark == "s" for mark in sampled]
    fields = {"id": [1] * len(mask), "sampled": mask}
    for name, values in (tokens or {}).items():
        left = iter(values)
        fields[name] = [next(left) if marked else 0.0 for marked in mask]
    return {"tokens": fields, **columns}


def rewarded(rewards, groups=None):
    """An episode of two sampled tokens for each reward."""
    groups = groups or [0] * len(rewards)
    return from_rows([row("-ss", reward=r, group=g) for r, g in zip(rewards, groups, strict=True)])


def on_sampled(batch, name):
    return batch["tokens", name][batch["tokens", "sampled"]].tolist()
