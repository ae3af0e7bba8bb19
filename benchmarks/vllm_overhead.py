"""Tokens a second of bare vLLM and of ``VLLMEngine``, on the same work.

python benchmarks/vllm_overhead.py

Bare vLLM is ``LLM.generate`` on the engine's own ``LLM``, with the same seeds and log-probs. The two take turns.
"""

import argparse
import random
import statistics
import time
from collections.abc import Sequence

import vllm

from rlkit import Policy, VLLMEngine, tune_process
from rlkit.engines import Request, Sampling


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    for name, default in {"prompts": 8, "samples": 8, "tokens": 128, "prompt_tokens": 64, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    tune_process()
    policy, rng = Policy.from_pretrained(args.model, dtype=args.dtype), random.Random(0)

    def work(tokens: int) -> list[Request]:
        """New prompts each time, so that no side finds another's in its cache."""
        prompts = [rng.choices(range(100, 5000), k=args.prompt_tokens) for _ in range(args.prompts)]
        return [Request(p, tokens, rng.getrandbits(60), Sampling(ignore_eos=True)) for p in prompts * args.samples]

    def bare(requests: Sequence[Request]) -> int:
        settings = {"ignore_eos": True, "logprobs": 0, "detokenize": False}
        params = [vllm.SamplingParams(max_tokens=r.max_tokens, seed=r.seed, **settings) for r in requests]
        outputs = engine.llm.generate([{"prompt_token_ids": r.prompt} for r in requests], params, use_tqdm=False)
        return sum(len(output.outputs[0].token_ids) for output in outputs)

    def wrapped(requests: Sequence[Request]) -> int:
        return sum(len(generation.ids) for generation in engine.generate(requests))

    with VLLMEngine(policy) as engine:
        sides = {"VLLMEngine": wrapped, "bare vLLM": bare}
        rates: dict[str, list[float]] = {name: [] for name in sides}
        for side in sides.values():
            side(work(4))
        for _ in range(args.rounds):
            for name, side in sides.items():
                requests, start = work(args.tokens), time.perf_counter()
                rates[name].append(side(requests) / (time.perf_counter() - start))
        policy.mark_updated()
        start = time.perf_counter()
        engine.sync()
        print(f"A sync of VLLMEngine, with its check: {time.perf_counter() - start:.2f} s")
    for name, values in rates.items():
        median, base = statistics.median(values), statistics.median(rates["bare vLLM"])
        print(f"{name}: {median:.0f} tokens/s ({min(values):.0f} to {max(values):.0f}), {median / base:.1%} of bare")


if __name__ == "__main__":
    main()
