"""rlkit on a workload, with its defaults: through the Python API, or through the command line."""

from __future__ import annotations

import functools
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import outside
import time_to_target
import torch
import workloads

import rlkit
from rlkit.cli.main import main
from rlkit.engines import Request, Sampling
from rlkit.models.forward import kernels
from rlkit.models.forward.tree import PrefixTree


def run(case: Any) -> dict[str, Any]:
    if hasattr(rlkit, "tune_process"):  # compare.py --against also runs this file on commits that tune on import.
        rlkit.tune_process()
    parts = {"sampling": _sampling, "evaluation": _evaluation, "outside": outside.run, "help": _help}
    parts |= {"grpo": _grpo, "update": _grpo, "to-target": time_to_target.with_rlkit}
    return _command_line(case) if case.work.command_line else parts.get(case.work.method, _command_line)(case)


def make_policy(case: Any) -> rlkit.Policy:
    work, dtype = case.work, getattr(torch, case.dtype)
    model = workloads.load_model(work.model, dtype if work.lora else torch.float32, case.device, work.train_vision)
    return rlkit.Policy(rlkit.LoRA(work.lora).add_to(model) if work.lora else model, case.processor, dtype)


def _grpo(case: Any) -> dict[str, Any]:
    work, policy = case.work, make_policy(case)
    batches = _given(case) if work.method == "update" else _collector(case, policy)
    advantage, learner = rlkit.GroupAdvantage(), rlkit.Learner(rlkit.GRPOLoss(policy))
    steps, updates = [], []
    for _ in range(case.steps):
        started = case.clock()
        batch = next(batches)
        collected = case.clock()
        metrics = learner.step(advantage(batch)) | rlkit.training.batch_metrics(batch)
        if case.device == "cuda":
            torch.cuda.synchronize()
        steps.append(case.clock() - started)
        updates.append(case.clock() - collected)
        assert metrics["grad_norm"] > 0 and not metrics.get("frac_reward_zero_std")
    sampled = int(batch["tokens", "sampled"].sum())
    result = {"steps": steps, "updates": updates, "sampled": sampled, "longest": int(batch["length"].max())}
    if work.model == workloads.VISION:
        return result
    # Per weight and distinct token: 2 operations to sample, and 6 to train (4 where the weight is frozen).
    rows = [ids[: length - 1] for ids, length in zip(batch["tokens", "id"].numpy(), batch["length"], strict=True)]
    body = sum(m.weight.numel() for m in policy.backbone.body.modules() if isinstance(m, torch.nn.Linear))
    products = len(PrefixTree(rows).tokens) * body + sampled * policy.head.linear.weight.numel()
    unit = products / _matrix_rate(policy.dtype, case.device)
    update_limit = unit * (4 if work.lora else 6)
    limits = {"update_limit": update_limit, "limit": update_limit + 2 * unit * (work.method != "update")}
    return result | limits


def _collector(case: Any, policy: rlkit.Policy) -> rlkit.Collector:
    work, episodes = case.work, itertools.count()

    class Tool:
        async def reset(self, task: rlkit.Task) -> Any:
            self.number, self.turn = next(episodes) % (work.prompts * work.generations), 0
            return task.prompt

        async def step(self, message: Any) -> rlkit.Step:
            self.turn += 1
            result = workloads.tool_result(case.problems, case.processor, self.number, self.turn)
            return rlkit.Step(result, done=self.turn == work.turns)

    class Ragged(rlkit.LocalEngine):
        lengths = itertools.cycle(work.lengths)

        def add(self, request: Request) -> None:
            object.__setattr__(request, "max_tokens", next(self.lengths))
            super().add(request)

    return rlkit.Collector(
        rlkit.Tasks(case.rows, [workloads.spread_reward], env=Tool if work.turns > 1 else None),
        (Ragged if work.shortest else rlkit.LocalEngine)(policy),
        work.prompts,
        num_generations=work.generations,
        max_completion_length=work.tokens * work.turns,
        max_turn_length=work.tokens,
        ignore_eos=True,
    )


def _given(case: Any) -> Iterator[Any]:
    prompts = workloads.prompt_ids(case.rows, case.processor)
    completions, rows = workloads.given_completions(case.work), []
    for i, (ids, reward) in enumerate(zip(completions, workloads.spread_reward(completions), strict=True)):
        prompt = prompts[i // case.work.generations]
        tokens = {"id": prompt + ids, "sampled": [False] * len(prompt) + [True] * len(ids)}
        rows.append({"tokens": tokens, "group": i // case.work.generations, "reward": reward})
    return itertools.repeat(rlkit.data.from_rows(rows))


def _sampling(case: Any) -> dict[str, Any]:
    engine, work = rlkit.LocalEngine(make_policy(case)), case.work
    prompts = workloads.prompt_ids(case.rows, case.processor) * work.generations
    requests = [Request(prompt, work.tokens, seed, Sampling(ignore_eos=True)) for seed, prompt in enumerate(prompts)]

    def step() -> None:
        engine.generate(requests)
        engine.decoder.cache.clear()

    return {"steps": workloads.times(step, case.steps)}


def _evaluation(case: Any) -> dict[str, Any]:
    tasks, engine = rlkit.Tasks(case.rows, [workloads.spread_reward]), rlkit.LocalEngine(make_policy(case))
    evaluate = rlkit.Evaluator(tasks, engine, max_completion_length=case.work.tokens, ignore_eos=True)
    return {"steps": workloads.times(evaluate, case.steps)}


def _help(case: Any) -> dict[str, Any]:
    step = functools.partial(subprocess.run, [sys.executable, "-m", "rlkit", "--help"], check=True, capture_output=True)
    return {"steps": workloads.times(step, case.steps), "memory": None}


def _matrix_rate(dtype: torch.dtype, device: str) -> float:
    """Operations a second: the best of ten large products, by the fastest kernel that rlkit knows."""
    size = 8192 if device == "cuda" else 1536
    x, weight = torch.randn(2, size, size, device=device).to(dtype)
    weight, times = kernels.pack(weight, dtype), []
    for _ in range(10):
        started = time.perf_counter()
        kernels.linear(x, weight)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def _command_line(case: Any) -> dict[str, Any]:
    work = case.work
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data.jsonl")
        data.write_text("".join(json.dumps(row) + "\n" for row in case.rows))
        flags = {"model": work.model, "data": data, "output_dir": Path(folder, "run"), "dtype": case.dtype}
        flags |= {
            "max_steps": case.steps,
            "prompts_per_step": work.prompts,
            "learning_rate": 1e-6,
            "device": case.device,
        }
        if work.method not in ("sft", "dpo", "reward-model"):
            flags |= {
                "num_generations": work.generations,
                "max_completion_length": work.tokens,
                "ignore_eos": True,
            }
            if work.method != "distill":
                flags["reward"] = f"{workloads.__file__}:spread_reward"
        if work.recompute:
            flags["gradient_checkpointing"] = True
        if work.lora:
            flags["lora_r"] = work.lora
        main([work.method, *(f"--{name}={value}" for name, value in flags.items())])
        lines = [json.loads(line) for line in Path(folder, "run", "metrics.jsonl").read_text().splitlines()]
    return {"steps": [line["step_time"] for line in lines], "updates": [line["time/update"] for line in lines]}
