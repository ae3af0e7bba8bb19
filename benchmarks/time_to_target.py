"""Wall time until the default task's training reward, averaged over three steps, reaches 60%: rlkit beside TRL."""

from __future__ import annotations

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import jsonargparse
from workloads import SMALL

TARGET, MOST_STEPS, LEARNING_RATE, TOKENS = 0.6, 60, 2e-5, 20


def reached(rewards: list[float]) -> bool:
    return len(rewards) >= 3 and statistics.fmean(rewards[-3:]) >= TARGET


def with_rlkit(seed: int, dtype: str) -> tuple[float, list[float]]:
    import rlkit

    policy = rlkit.Policy.from_pretrained(SMALL, dtype=dtype)
    tasks = rlkit.envs.BUILT_IN["arithmetic"](seed=seed)
    collector = rlkit.Collector(tasks, rlkit.LocalEngine(policy), max_completion_length=TOKENS, seed=seed)
    advantage, learner, rewards = rlkit.GroupAdvantage(), rlkit.Learner(rlkit.GRPOLoss(policy), LEARNING_RATE), []
    started = time.perf_counter()
    while not reached(rewards) and len(rewards) < MOST_STEPS:
        batch = next(collector)
        learner.step(advantage(batch))
        rewards.append(float(batch["reward"].mean()))
    return time.perf_counter() - started, rewards


def with_trl(seed: int, dtype: str) -> tuple[float, list[float]]:
    import datasets
    import transformers
    import trl

    from rlkit.collectors.chat import as_messages
    from rlkit.envs.builtin.arithmetic import arithmetic, right_number

    source, rewards = arithmetic(seed=seed), []
    tasks = itertools.islice(iter(source.draw, None), 8 * MOST_STEPS)
    rows = [{"prompt": as_messages(task.prompt, task.system_prompt), **task.row} for task in tasks]

    def reward(completions: Any, completion_ids: Any, answer: Any, **_: Any) -> list[float]:
        end = trainer.processing_class.eos_token_id
        scores = right_number(completions, answer, ["stop" if ids[-1] == end else "length" for ids in completion_ids])
        rewards.append(statistics.fmean(scores))
        return scores

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_training_stop |= reached(rewards)

    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            folder,
            max_steps=MOST_STEPS,
            per_device_train_batch_size=16,
            gradient_accumulation_steps=4,
            max_completion_length=TOKENS,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            epsilon_high=0.28,
            bf16=dtype == "bfloat16",
            model_init_kwargs={"dtype": "float32"},
            use_cpu=True,
            gradient_checkpointing=False,
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
            seed=seed,
        )
        trainer = trl.GRPOTrainer(SMALL, reward, config, datasets.Dataset.from_list(rows), callbacks=[Stop()])
        started = time.perf_counter()
        trainer.train()
        return time.perf_counter() - started, rewards


def main(dtype: str = "float32", side: str = "", seed: int = 0) -> None:
    """Run both sides on three seeds, each in a process of its own; or, with ``side``, that one run."""
    if side:
        seconds, rewards = {"rlkit": with_rlkit, "trl": with_trl}[side](seed, dtype)
        outcome = "reached" if reached(rewards) else "MISSED"
        print(f"\n{side}, seed {seed}: {outcome} in {len(rewards)} steps, {seconds:.0f} s")
        return
    for seed, side in itertools.product(range(3), ("rlkit", "trl")):
        command = [sys.executable, __file__, f"--dtype={dtype}", f"--side={side}", f"--seed={seed}"]
        print(subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()[-1], flush=True)


if __name__ == "__main__":
    jsonargparse.auto_cli(main)
