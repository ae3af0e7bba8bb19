"""Expert iteration: sample several completions for each prompt, keep the best, and fine-tune on what was kept."""

from __future__ import annotations

from dataclasses import dataclass

import rlkit
from rlkit.cli.config import CollectorConfig, LearnerConfig


@dataclass(kw_only=True)
class Config(LearnerConfig, CollectorConfig):
    keep_best: int = 1
    """The most episodes to keep for each prompt."""
    min_reward: float | None = 1.0
    """Keep only episodes with at least this reward; null keeps the best, however bad."""
    max_uses: int = 1
    """For how many steps each kept episode is trained on."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "keep_best", "max_uses")


def main(config: Config) -> None:
    tasks, held_out = config.build_tasks()
    with config.build_run() as run:
        policy = config.build_policy()
        collector = config.build_collector(tasks, policy)
        best = rlkit.TopK(config.keep_best, config.min_reward)
        room = config.prompts_per_step * config.max_uses
        buffer = rlkit.ReplayBuffer(room, batch_size=room, max_uses=config.max_uses, seed=config.seed)
        learner = config.build_learner(rlkit.SFTLoss(policy))
        evaluator = config.build_evaluator(held_out, collector)

        for batch in run.steps(policy, collector, evaluator, learner=learner, buffer=buffer):
            kept = buffer.extend(best(batch))
            run.log({"buffer/added": len(kept), "buffer/size": len(buffer)})
            # With nothing to learn from, an empty batch still moves the schedule on.
            run.log(learner.step(buffer.sample() if len(buffer) else batch[:0]))
