"""Wall time until the default task's training reward, averaged over three steps, reaches 60%: rlkit beside TRL."""

from __future__ import annotations

import gc
import itertools
import statistics
import tempfile
import time
from typing import Any

from workloads import SMALL

TARGET, MOST_STEPS, LEARNING_RATE, TOKENS = 0.6, 60, 2e-5, 20


def reached(rewards: list[float]) -> bool:
    return len(rewards) >= 3 and statistics.fmean(rewards[-3:]) >= TARGET


def with_rlkit(case: Any) -> dict[str, Any]:
    return _seeds(_rlkit, case)


def with_trl(case: Any) -> dict[str, Any]:
    return _seeds(_trl, case)


def _seeds(train: Any, case: Any) -> dict[str, Any]:
    """Loading the model is not timed."""
    runs = []
    for seed in range(3):
        gc.collect()  # The model of the run before.
        runs.append(train(seed, case))
    if not all(reached(rewards) for _, rewards in runs):
        raise RuntimeError(f"A run did not reach the target: {runs}")
    return {"steps": [seconds for seconds, _ in runs], "steps_taken": [len(rewards) for _, rewards in runs]}


def _rlkit(seed: int, case: Any) -> tuple[float, list[float]]:
    import rlkit

    policy = rlkit.Policy.from_pretrained(SMALL, device="cpu", dtype=case.dtype)
    tasks = rlkit.envs.BUILT_IN["arithmetic"](seed=seed)
    collector = rlkit.Collector(tasks, rlkit.LocalEngine(policy), max_completion_length=TOKENS, seed=seed)
    advantage, learner, rewards = rlkit.GroupAdvantage(), rlkit.Learner(rlkit.GRPOLoss(policy), LEARNING_RATE), []
    started = time.perf_counter()
    while not reached(rewards) and len(rewards) < MOST_STEPS:
        batch = next(collector)
        learner.step(advantage(batch))
        rewards.append(float(batch["reward"].mean()))
    return time.perf_counter() - started, rewards


def _trl(seed: int, case: Any) -> tuple[float, list[float]]:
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
            per_device_train_batch_size=case.micro_batch,
            gradient_accumulation_steps=64 // case.micro_batch,
            max_completion_length=TOKENS,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            epsilon_high=0.28,
            bf16=case.dtype != "float32",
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
