"""A tiny model learns from its own samples, through the real engine and collector."""

import itertools

import pytest
import torch
from tabular import total
from tiny import tiny_model, tiny_policy
from transformers import AutoModelForSequenceClassification

import rlkit
from rlkit.objectives import Objective
from rlkit.transforms import BatchAdvantage, LeaveOneOutAdvantage, Transform

STEPS = 15


def low_tokens(completion_ids):
    """About 0.5 at the start."""
    return [sum(token < 132 for token in ids) / len(ids) for ids in completion_ids]


def batches(policy, steps=STEPS):
    tasks = rlkit.Tasks([{"prompt": "a"}, {"prompt": "b"}], rewards=[low_tokens])
    settings = {"num_generations": 16, "max_completion_length": 3, "raw_prompts": True}
    return itertools.islice(rlkit.Collector(tasks, rlkit.LocalEngine(policy), 2, **settings), steps)


def last_reward(policy, step):
    rewards = []
    for batch in batches(policy):
        rewards.append(batch["reward"].mean().item())
        step(batch)
    return sum(rewards[-2:]) / 2


def ppo(policy, critic):
    return rlkit.PPOLoss(policy, critic), lambda batch: rlkit.GAE()(rlkit.CriticValue(critic)(batch))


METHODS = {
    "dapo": lambda policy: (rlkit.GRPOLoss.dapo(policy), rlkit.GroupAdvantage()),
    "ppo_head": lambda policy: ppo(policy, rlkit.ValueHead(policy)),
    "dr_grpo": lambda policy: (rlkit.GRPOLoss.dr_grpo(policy, 3), rlkit.GroupAdvantage("none")),
    "gspo": lambda policy: (rlkit.GRPOLoss.gspo(policy), rlkit.GroupAdvantage()),
    "cispo": lambda policy: (rlkit.GRPOLoss.cispo(policy), rlkit.GroupAdvantage()),
    "sapo": lambda policy: (rlkit.GRPOLoss.sapo(policy), rlkit.GroupAdvantage()),
    "rloo": lambda policy: (rlkit.GRPOLoss(policy), LeaveOneOutAdvantage()),
    "reinforce_pp": lambda policy: (rlkit.GRPOLoss(policy), BatchAdvantage()),
    "ppo_model": lambda policy: ppo(
        policy,
        rlkit.ScalarModel(tiny_model(auto=AutoModelForSequenceClassification, num_labels=1, initializer_range=0.01)),
    ),
}


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (i > 1)) for i, x in enumerate(METHODS)])
def test_reward_rises_and_falls_with_the_sign_of_the_advantage(name, sign):
    policy = tiny_policy(initializer_range=0.02)
    objective, advantage = METHODS[name](policy)
    learner = rlkit.Learner(objective, 0.02, mini_batches=2)

    def step(batch):
        advantage(batch)["tokens", "advantage"].mul_(sign)
        learner.step(batch)

    assert sign * (last_reward(policy, step) - 0.5) > 0.3


def test_a_student_moves_towards_its_teacher():
    student, teacher = tiny_policy(initializer_range=0.02), tiny_policy(seed=1, initializer_range=0.02)
    teacher.model.lm_head.bias = torch.nn.Parameter(4.0 * (torch.arange(264) < 132))
    score = rlkit.ReferenceLogProb(teacher.requires_grad_(False))
    learner = rlkit.Learner(rlkit.DistillLoss(student), 0.02, mini_batches=2)
    assert last_reward(student, lambda batch: learner.step(score(batch.exclude("reward")))) > 0.8


def test_the_users_own_optimiser_and_loop():
    policy = tiny_policy(initializer_range=0.02)
    loss, optimizer = rlkit.GRPOLoss(policy), torch.optim.Adam(policy.parameters(), lr=0.04)

    def step(batch):
        total(loss(rlkit.GroupAdvantage()(batch))).backward()
        optimizer.step()
        optimizer.zero_grad()

    assert last_reward(policy, step) > 0.8


class AboveMedian(Transform):
    in_keys, out_keys = ("reward",), ("good",)

    def transform(self, batch):
        return batch.set("good", batch["reward"] > batch["reward"].median().clamp(max=0.9))


class Imitate(Objective):
    in_keys = ("good",)

    def losses(self, batch):
        log_prob = self.model(batch).log_prob
        return {"loss_imitate": self.add_up(-log_prob * batch["good"][:, None], batch)}, {"good": batch["good"]}


def test_an_objective_and_a_transform_from_outside_the_package():
    policy, logged = tiny_policy(initializer_range=0.02), []
    learner = rlkit.Learner(Imitate(policy), 0.02, mini_batches=2)
    assert last_reward(policy, lambda batch: logged.append(learner.step(AboveMedian()(batch))["good"])) > 0.8
    assert logged[-1] > logged[0]
