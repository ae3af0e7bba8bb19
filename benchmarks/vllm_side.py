"""The peer for sampling: bare ``vllm.LLM.generate``, on the ``LLM`` that ``VLLMEngine`` sets up."""

from __future__ import annotations

from typing import Any

import rlkit_side
import vllm
import workloads

import rlkit


def run(case: Any) -> dict[str, Any]:
    work = case.work
    prompts = [{"prompt_token_ids": ids} for ids in workloads.prompt_ids(case.rows, case.processor)]
    settings = vllm.SamplingParams(
        work.generations, max_tokens=work.tokens, ignore_eos=True, logprobs=0, detokenize=False
    )
    with rlkit.VLLMEngine(rlkit_side.make_policy(case)) as engine:
        engine.sync()

        def step() -> None:
            engine.llm.generate(prompts, settings, use_tqdm=False)
            engine.llm.reset_prefix_cache()

        return {"steps": workloads.times(step, case.steps), "versions": f"vllm {vllm.__version__}"}
