"""How much of float32's fall in loss bfloat16 keeps after five SFT steps: in the learner, an engine and the export.

Under torchrun it trains on several ranks. `--engine vllm` and `--engine URL` need vLLM.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
from typing import Any
from unittest import mock

import requests
import torch
from peft import AutoPeftModelForCausalLM
from tensordict import TensorDict
from transformers import AutoModelForCausalLM
from workloads import SMALL

import rlkit
from rlkit.distributed import ranks, sharding
from rlkit.engines import Request, Sampling
from rlkit.engines.local import decode_step
from rlkit.envs.builtin.stored_sums import sum_demonstrations

CASES = {"1e-6": (1e-6, None), "5e-6": (5e-6, None), "lora": (1e-5, rlkit.LoRA())}
Row = tuple[list[int], list[int]]
"""A prompt and its reply."""


def rows_of(batch: TensorDict) -> list[Row]:
    pairs = zip(batch["tokens", "id"], batch["tokens", "sampled"], strict=True)
    return [(ids[: sampled.byte().argmax()].tolist(), ids[sampled].tolist()) for ids, sampled in pairs]


def local_loss(engine: Any, rows: list[Row]) -> float:
    """The engine decodes as ever, but is made to draw the replies."""
    replies = {Request(prompt, len(reply), sampling=Sampling(ignore_eos=True)): reply for prompt, reply in rows}

    def draw(logits: torch.Tensor, *_: Any) -> tuple[torch.Tensor, ...]:
        streams = [row.stream for row in engine.decoder.rows.owners]
        tokens = torch.tensor([replies[stream.request][len(stream.generation.ids)] for stream in streams])
        return tokens, logits.log_softmax(1)[range(len(tokens)), tokens], logits.new_empty(len(tokens), 2, 0)

    with mock.patch.object(decode_step, "draw", draw):
        return -statistics.fmean(x for generation in engine.generate(list(replies)) for x in generation.log_probs)


def vllm_loss(engine: Any, rows: list[Row]) -> float:
    engine.sync()
    texts, settings = [prompt + reply for prompt, reply in rows], {"max_tokens": 1, "prompt_logprobs": 0}
    if isinstance(engine, rlkit.VLLMEngine):
        import vllm

        prompts = [{"prompt_token_ids": ids} for ids in texts]
        outputs = engine.llm.generate(prompts, vllm.SamplingParams(**settings, detokenize=False), use_tqdm=False)
        scores = [[x and x[i].logprob for i, x in zip(ids, o.prompt_logprobs)] for ids, o in zip(texts, outputs)]  # noqa: B905
    else:
        body = settings | {"prompt": texts, "model": engine._adapter}
        choices = requests.post(f"{engine.servers[0].url}/v1/completions", json=body, timeout=600).json()["choices"]
        tables = [choice["prompt_logprobs"] for choice in choices]
        scores = [[x and x[str(i)]["logprob"] for i, x in zip(ids, row)] for ids, row in zip(texts, tables)]  # noqa: B905
    return -statistics.fmean(x for row, (prompt, _) in zip(scores, rows, strict=True) for x in row[len(prompt) :])


@torch.no_grad()
def export_loss(policy: rlkit.Policy, merge: bool, batch: TensorDict) -> float:
    """Under plain transformers or, for an adapter, plain peft."""
    ids, sampled = batch["tokens", "id"], batch["tokens", "sampled"]
    with tempfile.TemporaryDirectory() as folder, sharding.gathered(policy):
        if not ranks.first():
            return torch.nan
        policy.save_pretrained(folder, merge=merge)
        model = (AutoModelForCausalLM if merge else AutoPeftModelForCausalLM).from_pretrained(
            folder, dtype=policy.dtype
        )
        hidden = model.get_decoder()(input_ids=ids).last_hidden_state[:, :-1][sampled[:, 1:]]
        return float(torch.nn.functional.cross_entropy(model.get_output_embeddings()(hidden).float(), ids[sampled]))


def falls(rate: float, lora: rlkit.LoRA | None, dtype: str, engine_name: str | None) -> dict[str, float]:
    """The fall in the held-out loss, by where it is measured. Without an engine, only in the learner."""
    policy = rlkit.Policy.from_pretrained(SMALL, device="cpu", dtype=dtype, lora=lora)
    training, held_out = (
        rlkit.ConversationCollector(rlkit.Conversations(sum_demonstrations(split)), policy.tokenizer, 16)
        for split in ("train", "test")
    )
    batch, learner = held_out.once(200), rlkit.Learner(rlkit.SFTLoss(policy), rate)
    measures = {"learner": lambda: -float(policy.log_probs(batch)[batch["tokens", "sampled"]].mean())}
    if engine_name:
        kind = {"local": rlkit.LocalEngine, "vllm": rlkit.VLLMEngine}.get(engine_name)
        engine = kind(policy) if kind else rlkit.VLLMServerEngine(policy, engine_name)
        measures["engine"] = lambda: (local_loss if engine_name == "local" else vllm_loss)(engine, rows_of(batch))
    if engine_name == "local":
        measures["export"] = lambda: export_loss(policy, True, batch)
        measures |= {"adapter under peft": lambda: export_loss(policy, False, batch)} if lora else {}
    before = {name: measure() for name, measure in measures.items()}
    for _ in range(5):
        learner.step(next(training))
    fall = {name: before[name] - measure() for name, measure in measures.items()}
    if engine_name:
        engine.close()
    return fall


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="local", help="local, vllm, or the URL of a vLLM server in bfloat16")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    rlkit.tune_process()
    for name in options.cases:
        exact = falls(*CASES[name], "float32", None)["learner"]
        shares = {where: fall / exact for where, fall in falls(*CASES[name], "bfloat16", options.engine).items()}
        if ranks.first():
            print(f"{name}: float32 falls by {exact:.4f};", ", ".join(f"{k} {x:.0%}" for k, x in shares.items()))


if __name__ == "__main__":
    main()
