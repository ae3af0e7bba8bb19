"""A run of a tiny model on made-up batches."""

import os

import torch
from launch import lines
from tiny import ragged_batch, tiny_policy

from rlkit import GroupAdvantage, GRPOLoss, Learner, Run, RunError


class Batches:
    """Moves its position before it fails, as a collector does."""

    def __init__(self, fails_at=None):
        self.drawn, self.fails_at = 0, fails_at

    def __next__(self):
        self.drawn += 1
        if self.drawn == self.fails_at:
            raise RunError("The engine died.")
        return ragged_batch(self.drawn, groups=1)

    def state_dict(self):
        return {"drawn": self.drawn}

    def load_state_dict(self, state):
        self.drawn = state["drawn"]


def train(folder, max_steps=4, *, policy=None, collector=None, evaluate=None, in_step=lambda run: None, **options):
    policy = policy or tiny_policy()
    learner = Learner(GRPOLoss(policy), 1e-2)
    with Run(folder, max_steps, **options) as run:
        for batch in run.steps(policy, collector or Batches(), evaluate, learner=learner):
            run.log(learner.step(GroupAdvantage()(batch)))
            in_step(run)
    return policy


def saved(folder):
    return sorted(os.listdir(folder / "checkpoints"))


def assert_ends_as_if_unbroken(folder, **options):
    resumed, unbroken = train(folder, resume=True, **options), train(folder.with_name("unbroken"), **options)
    assert all(map(torch.equal, resumed.parameters(), unbroken.parameters()))
    assert [line["step"] for line in lines(folder / "metrics.jsonl")] == [1, 2, 3, 4]
