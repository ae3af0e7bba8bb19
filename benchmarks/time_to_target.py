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


class Curve:
    """Each step's reward, and the seconds until its end."""

    def __init__(self) -> None:
        self.rewards: list[float] = []
        self.seconds: list[float] = []

    def start(self) -> None:
        self.started = time.perf_counter()

    def end_step(self) -> None:
        self.seconds.append(time.perf_counter() - self.started)

    @property
    def reached(self) -> bool:
        return len(self.rewards) >= 3 and statistics.fmean(self.rewards[-3:]) >= TARGET


def with_rlkit(case: Any) -> dict[str, Any]:
    return _seeds(_rlkit, case)


def with_trl(case: Any) -> dict[str, Any]:
    return _seeds(_trl, case)


def _seeds(train: Any, case: Any) -> dict[str, Any]:
    """Loading the model is not timed."""
    curves = [Curve() for _ in range(3)]
    for seed, curve in enumerate(curves):
        gc.collect()  # The model of the run before.
        train(seed, case, curve)
        if not curve.reached:
            raise RuntimeError(f"Seed {seed} did not reach the target: {curve.rewards}")
    return {"steps": [x.seconds[-1] for x in curves], "curves": [[x.seconds, x.rewards] for x in curves]}


def _rlkit(seed: int, case: Any, curve: Curve) -> None:
    import rlkit

    policy = rlkit.Policy.from_pretrained(SMALL, device="cpu", dtype=case.dtype)
    tasks = rlkit.envs.BUILT_IN["arithmetic"](seed=seed)
    collector = rlkit.Collector(tasks, rlkit.LocalEngine(policy), max_completion_length=TOKENS, seed=seed)
    advantage, learner = rlkit.GroupAdvantage(), rlkit.Learner(rlkit.GRPOLoss(policy), LEARNING_RATE)
    curve.start()
    while not curve.reached and len(curve.rewards) < MOST_STEPS:
        batch = next(collector)
        learner.step(advantage(batch))
        curve.rewards.append(float(batch["reward"].mean()))
        curve.end_step()


def _trl(seed: int, case: Any, curve: Curve) -> None:
    import datasets
    import transformers
    import trl

    from rlkit.chat import as_messages
    from rlkit.envs.builtin.arithmetic import arithmetic, right_number

    source = arithmetic(seed=seed)
    tasks = itertools.islice(iter(source.draw, None), 8 * MOST_STEPS)
    rows = [{"prompt": as_messages(task.prompt, task.system_prompt), **task.row} for task in tasks]

    def reward(completions: Any, completion_ids: Any, answer: Any, **_: Any) -> list[float]:
        end = trainer.processing_class.eos_token_id
        scores = right_number(completions, answer, ["stop" if ids[-1] == end else "length" for ids in completion_ids])
        curve.rewards.append(statistics.fmean(scores))
        return scores

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            curve.end_step()
            control.should_training_stop |= curve.reached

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
        curve.start()
        trainer.train()
