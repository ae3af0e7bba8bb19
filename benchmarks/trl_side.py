"""The peer on a workload: TRL's trainer for the method, with activation checkpointing off and no KL term."""

from __future__ import annotations

import functools
import tempfile
import time
from collections.abc import Callable
from typing import Any

import datasets
import peft
import time_to_target
import torch
import transformers
import trl
import workloads


class _Clock(transformers.TrainerCallback):
    def __init__(self, read: Callable[[], float]) -> None:
        self.read = read
        self.times: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(self.read())

    on_step_end = on_train_begin


class _Ragged(transformers.StoppingCriteria):
    """``generate`` pads a stopped row with the end token, and the first of those counts as sampled."""

    def __init__(self, work: workloads.Workload) -> None:
        self.lengths, self.drawn = torch.tensor(work.lengths * work.prompts), 0

    def __call__(self, ids: Any, *_: Any, **__: Any) -> Any:
        self.drawn = self.drawn % int(self.lengths.max()) + 1
        return ((self.drawn >= self.lengths - 1) & (self.lengths < self.lengths.max())).to(ids.device)


def run(case: Any) -> dict[str, Any]:
    work = case.work
    if work.method == "to-target":
        return time_to_target.with_trl(case)
    stored = torch.bfloat16 if case.dtype == "bfloat16-weights" else torch.float32
    # cuDNN's attention builds a plan for each new length, which makes generation several times slower.
    torch.backends.cuda.enable_cudnn_sdp(work.method == "update")
    if work.turns > 1:
        return {"steps": _generate_per_turn(case, workloads.load_model(work.model, stored, case.device))}
    if work.method == "evaluation":
        return {"steps": _evaluate(case, workloads.load_model(work.model, stored, case.device))}
    clock = _Clock(case.clock)
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(case, stored, folder, callbacks=[clock])
        trainer.train()
    result: dict[str, Any] = {"steps": [end - start for start, end in zip(clock.times, clock.times[1:], strict=False)]}
    if lengths := [
        log["completions/mean_length"] for log in trainer.state.log_history if "completions/mean_length" in log
    ]:
        result["sampled"] = lengths[-1] * work.prompts * work.generations
    return result


def make_trainer(case: Any, stored: torch.dtype, folder: str, **options: Any) -> Any:
    work = case.work
    settings = {
        "output_dir": folder,
        "max_steps": case.steps,
        "per_device_train_batch_size": case.micro_batch,
        "gradient_accumulation_steps": work.prompts * work.generations // case.micro_batch,
        "learning_rate": 1e-6,
        "lr_scheduler_type": "constant",
        "bf16": case.dtype != "float32",
        "use_cpu": case.device == "cpu",
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    sampling = {
        "max_completion_length": work.tokens,
        "generation_kwargs": {"min_new_tokens": work.tokens},
    }
    options |= {"train_dataset": datasets.Dataset.from_list(case.rows), "processing_class": case.processor}
    if work.lora:
        options["peft_config"] = peft.LoraConfig(
            r=work.lora, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"
        )
    if work.method == "reward-model":
        return trl.RewardTrainer(
            work.model, trl.RewardConfig(**settings, model_init_kwargs={"dtype": stored}), **options
        )
    model = workloads.load_model(work.model, stored, case.device, work.train_vision)
    if work.method == "sft":
        return trl.SFTTrainer(model, trl.SFTConfig(**settings), **options)
    if work.method == "dpo":
        return trl.DPOTrainer(
            model, workloads.load_model(work.model, stored, case.device), trl.DPOConfig(**settings), **options
        )
    if work.method == "distill":
        teacher = workloads.load_model(workloads.MEDIUM, stored, case.device)
        return trl.DistillationTrainer(model, teacher, trl.DistillationConfig(**settings, **sampling), **options)
    if work.shortest:
        model.generate = functools.partial(model.generate, stopping_criteria=[_Ragged(work)])
    config = trl.GRPOConfig(
        **settings,
        **sampling,
        num_generations=work.generations,
        epsilon_high=0.28,
        shuffle_dataset=False,
        router_aux_loss_coef=0.0,
    )
    trainer = trl.GRPOTrainer(model, workloads.spread_reward, config, **options)
    if work.method == "update":
        given = workloads.given_completions(work)
        trainer._generate_single_turn = lambda *_, **__: (given, None, None)
    return trainer


def _padded(case: Any, rows: list[list[int]]) -> Any:
    return case.processor.pad({"input_ids": rows}, padding_side="left", return_tensors="pt").to(case.device)


def _generate(case: Any, model: Any, rows: list[list[int]]) -> list[list[int]]:
    lengths = {"min_new_tokens": case.work.tokens, "max_new_tokens": case.work.tokens}
    with torch.autocast(case.device, torch.bfloat16, enabled=case.dtype == "bfloat16"):
        drawn = model.generate(**_padded(case, rows), do_sample=True, top_k=0, **lengths)
    return drawn[:, -case.work.tokens :].tolist()


def _evaluate(case: Any, model: Any) -> list[float]:
    """TRL's own evaluation also computes a loss. This is its sampling alone, with prompts of like length together."""

    def step() -> None:
        prompts = sorted(workloads.prompt_ids(case.rows, case.processor), key=len)
        for start in range(0, len(prompts), case.micro_batch):
            workloads.spread_reward(_generate(case, model, prompts[start : start + case.micro_batch]))

    return workloads.times(step, case.steps)


def _generate_per_turn(case: Any, model: Any) -> list[float]:
    """TRL's tool loop refuses SmolLM2, whose template has no tools. This is that loop's work, written plainly."""
    work, tokenizer, device = case.work, case.processor, case.device
    optimizer, times = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True), []
    autocast = torch.autocast(device, torch.bfloat16, enabled=case.dtype == "bfloat16")
    prompts = workloads.prompt_ids(case.rows, tokenizer)
    for _ in range(case.steps):
        started = time.perf_counter()
        rows = [list(prompt) for prompt in prompts for _ in range(work.generations)]
        sampled: list[list[int]] = [[] for _ in rows]
        for turn in range(1, work.turns + 1):
            for i, ids in enumerate(_generate(case, model, rows)):
                result = workloads.tool_result(case.problems, tokenizer, i, turn)
                glue = f"<|im_end|>\n<|im_start|>user\n{result}<|im_end|>\n<|im_start|>assistant\n" * (
                    turn < work.turns
                )
                extra = tokenizer.encode(glue, add_special_tokens=False)
                rows[i] += ids + extra
                sampled[i] += [1] * len(ids) + [0] * len(extra)
        reward = torch.tensor(workloads.spread_reward(rows), device=device).view(work.prompts, -1)
        advantage = ((reward - reward.mean(1, keepdim=True)) / (reward.std(1, keepdim=True) + 1e-4)).flatten()
        for start in range(0, len(rows), case.micro_batch):
            part = slice(start, start + case.micro_batch)
            inputs, width = _padded(case, rows[part]), max(map(len, sampled[part]))
            mask = torch.tensor([[0] * (width - len(row)) + row for row in sampled[part]], device=device)
            with autocast:
                logits = model(**inputs, logits_to_keep=width + 1, use_cache=False).logits[:, :-1]
            log_prob = logits.float().log_softmax(-1).gather(2, inputs["input_ids"][:, -width:, None])[..., 0]
            (-(log_prob * mask * advantage[part, None]).sum() / sum(map(sum, sampled))).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return times
