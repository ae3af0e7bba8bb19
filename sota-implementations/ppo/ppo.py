"""PPO: train a policy and a critic (a value model), with advantages from GAE."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import rlkit
from rlkit.cli.config import PATH, PolicyGradientConfig


@dataclass(kw_only=True)
class Config(PolicyGradientConfig):
    epsilon_high: float = 0.2
    """The ratio is clipped above at 1 + epsilon_high."""
    critic_model: str | None = field(default=None, metadata=PATH)
    """Train a separate critic from this model, which has the policy's tokenizer. By default, a head on the policy."""
    critic_learning_rate: float | None = None
    """The critic's learning rate. By default 1e-4 for a value head, and 1e-5 for a separate critic."""
    vf_coef: float = 0.1
    """The weight of the value loss."""
    cliprange_value: float | None = 0.2
    """The clipping range of the value loss; null turns value clipping off."""
    gamma: float = 1.0
    """The discount factor, per generated token."""
    lam: float = 0.95
    """GAE's lambda: from 0 (one step, then the critic) to 1 (the whole return)."""
    whiten_advantages: bool = True
    """Give each batch's advantages mean 0 and standard deviation 1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "critic_learning_rate", "vf_coef", "cliprange_value")
        self.fractions("gamma", "lam")

    def memory_settings(self) -> dict[str, Any]:
        return super().memory_settings() | {"critic": self.critic_model}

    def build_critic(self, policy: rlkit.Policy) -> rlkit.ValueHead | rlkit.ScalarModel:
        if self.critic_model is None:
            return rlkit.ValueHead(policy)
        critic = self.build_scalar_model(self.critic_model)
        self.same_tokens(policy, critic, "--critic_model")
        for weight in critic.head.parameters():  # A random head would drown the first steps' rewards.
            weight.detach().zero_()
        return critic


def main(config: Config) -> None:
    tasks, held_out = config.build_tasks()
    with config.build_run() as run:
        policy = config.build_policy()
        critic, reference = config.build_critic(policy), config.build_reference(policy)
        collector = config.build_collector(tasks, policy)
        evaluator = config.build_evaluator(held_out, collector)
        # In float32, the critic's pass can also give the old log-probs. In bfloat16 only the update's own passes can.
        shares_pass = config.num_iterations * config.mini_batches > 1 and policy.dtype.itemsize == 4
        transforms = [
            rlkit.CriticValue(critic, policy if shares_pass else None, config.token_budget),
            *config.build_transforms(reference),
            rlkit.GAE(config.gamma, config.lam, config.whiten_advantages),
        ]
        loss = rlkit.PPOLoss(
            policy,
            critic,
            vf_coef=config.vf_coef,
            cliprange_value=config.cliprange_value,
            critic_learning_rate=config.critic_learning_rate,
            **config.loss_settings(),
        )
        learner = config.build_learner(loss)

        for batch in run.steps(policy, collector, evaluator, learner=learner, reference=reference):
            for transform in transforms:
                batch = transform(batch)
            run.log(learner.step(batch))
