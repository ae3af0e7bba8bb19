"""The work that both sides do, and the models that they do it with."""

from __future__ import annotations

import json
import timeit
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"

# Random weights in the shapes of these models, with SmolLM2's tokenizer.
SHAPES: dict[str, dict[str, Any]] = {
    name: {
        "model_type": "qwen2",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
    }
    for name, (hidden, inner, layers, heads, kv_heads, vocabulary, tied) in {
        "Qwen2.5-0.5B": (896, 4864, 24, 14, 2, 151936, True),
        "Qwen2.5-7B": (3584, 18944, 28, 28, 4, 152064, False),
        "tiny": (32, 48, 2, 4, 2, 49152, True),
    }.items()
}


def _family(kind: str, hidden: int, inner: int, heads: tuple[int, int, int], **own: Any) -> dict[str, Any]:
    """About 100M weights in the proportions of a published model. ``heads`` is queries', keys', and their size."""
    sizes = dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))
    return {"model_type": kind, "vocab_size": 49152, "hidden_size": hidden, "intermediate_size": inner} | sizes | own


SHAPES |= {
    "Qwen3.5": _family(
        *("qwen3_5_text", 512, 1792, (4, 1, 256)),
        num_hidden_layers=12,
        linear_num_key_heads=8,
        linear_num_value_heads=8,
        tie_word_embeddings=True,
    ),
    "gpt-oss": _family("gpt_oss", 384, 384, (8, 1, 64), num_hidden_layers=8, num_local_experts=16),
    "Qwen3-MoE": _family(
        *("qwen3_moe", 384, 1152, (6, 1, 128)),
        num_hidden_layers=10,
        moe_intermediate_size=144,
        num_experts=32,
        num_experts_per_tok=4,
        norm_topk_prob=True,
    ),
    "Nemotron-H": _family(
        *("nemotron_h", 512, 2688, (4, 1, 128)),
        hybrid_override_pattern="M-M-M*-M-M-" * 2,
        mamba_num_heads=16,
        n_groups=1,
    ),
    "Gemma 4": _family(
        *("gemma4_text", 512, 2048, (4, 1, 128)),
        num_hidden_layers=10,
        layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 2,
        global_head_dim=256,
        num_kv_shared_layers=5,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=64,
        vocab_size_per_layer_input=49152,
        final_logit_softcapping=30.0,
    ),
    "Bloom": {"model_type": "bloom", "vocab_size": 49152, "hidden_size": 640, "n_layer": 14, "n_head": 10},
}


@dataclass(frozen=True)
class Workload:
    """One step's work. Every step has the same GSM8K prompts, and no group is flat.

    Attributes:
        method: A recipe's name, or a part: ``update`` (GRPO's, on given completions), ``sampling``, ``evaluation``,
            ``outside`` (all but the model), ``help``, or ``to-target`` (whole runs of the default task).
        tokens: Sampled in each turn, or in each given answer.
        shots: Worked examples before each question.
        system_tokens: The length of a system prompt that all prompts share.
        prompt_tokens: Fill each prompt to this length with text of its own.
        shortest: Lengths rise from this to ``tokens`` within each group, by a constant factor.
        train_vision: For the vision-language model, which gets new pictures at each step: train its tower too.
        command_line: Run GRPO through ``rlkit grpo``, as the other recipes always are.
        recompute: With activation checkpointing, on the command line.
        micro_batches: The peer's micro-batch sizes to try, the likeliest first. Without any, there is no peer.
    """

    description: str
    method: str = "grpo"
    model: str = SMALL
    prompts: int = 4
    generations: int = 8
    tokens: int = 64
    turns: int = 1
    shots: int = 0
    system_tokens: int = 0
    prompt_tokens: int = 0
    lora: int = 0
    shortest: int = 0
    train_vision: bool = False
    command_line: bool = False
    recompute: bool = False
    micro_batches: tuple[int, ...] = (4, 2, 8)

    @property
    def lengths(self) -> list[int]:
        """Of a group's completions."""
        factor = (self.shortest or self.tokens) / self.tokens
        return [round(self.tokens * factor ** (i / max(self.generations - 1, 1))) for i in range(self.generations)]


TOOL_TOKENS = 32
_GPU = Workload(
    "", model="Qwen2.5-0.5B", prompts=16, generations=16, tokens=512, prompt_tokens=100, micro_batches=(64,)
)
_GPU_7B = replace(_GPU, model="Qwen2.5-7B", lora=16, micro_batches=(8,))
_LONG = Workload(
    "2,000-token prompt, 1 x 4 x 32", prompts=1, generations=4, tokens=32, prompt_tokens=2000, micro_batches=(1,)
)
_PICTURES = Workload("SmolVLM-256M, 2 pictures x 8 x 24", model=VISION, prompts=2, tokens=24, micro_batches=(2, 1, 4))
WORKLOADS = {
    "short": Workload("short prompts, 4 x 8 x 64", micro_batches=(2, 4, 8, 16)),
    "command": Workload("the same through `rlkit grpo`", command_line=True, micro_batches=()),
    "few-shot": Workload("4 worked examples, 2 x 8 x 64", prompts=2, shots=4, micro_batches=(1, 2, 4)),
    "multi-turn": Workload(
        "4 turns of 32 + 32, 2 x 8", prompts=2, tokens=32, turns=4, system_tokens=300, micro_batches=(1, 2, 4)
    ),
    "long": _LONG,
    "long-recomputed": replace(
        _LONG,
        description="the same with `--gradient_checkpointing`",
        command_line=True,
        recompute=True,
        micro_batches=(),
    ),
    "lora": Workload("LoRA, 4 x 8 x 64", lora=16),
    "360m": Workload("SmolLM2-360M, 2 x 8 x 64", model=MEDIUM, prompts=2),
    "small-groups": Workload("small groups, 8 x 4 x 16", prompts=8, generations=4, tokens=16),
    "large-groups": Workload("a large group, 1 x 32 x 32", prompts=1, generations=32, tokens=32),
    "ragged": Workload("1 x 8 x 16 to 1,024", prompts=1, tokens=1024, shortest=16, micro_batches=(1, 2)),
    "qwen3.5": Workload("Qwen3.5, 4 x 8 x 72", model="Qwen3.5", tokens=72),
    "qwen3.5-few-shot": Workload(
        "Qwen3.5, 4 worked examples, 4 x 8 x 72", model="Qwen3.5", tokens=72, shots=4, micro_batches=(1, 2)
    ),
    "gpt-oss": Workload("gpt-oss, 4 x 8 x 72", model="gpt-oss", tokens=72, micro_batches=(8, 4, 16)),
    "qwen3-moe": Workload("Qwen3-MoE, 4 x 8 x 72", model="Qwen3-MoE", tokens=72, micro_batches=(8, 4, 16)),
    "nemotron-h": Workload("Nemotron-H, 4 x 8 x 72", model="Nemotron-H", tokens=72, micro_batches=(2, 1, 4)),
    "gemma4": Workload("Gemma 4, 4 x 8 x 72", model="Gemma 4", tokens=72),
    "plain-path": Workload("Bloom (the plain path), 4 x 8 x 72", model="Bloom", tokens=72),
    "pictures": _PICTURES,
    "pictures-trained": replace(
        _PICTURES, description="the same with the vision tower trained", train_vision=True, micro_batches=(1, 2)
    ),
    "sft": Workload("SFT, 16 x 64", "sft", prompts=16, generations=1),
    "dpo": Workload("DPO, 4 pairs, 512 + 64", "dpo", generations=1, prompt_tokens=512, micro_batches=(1, 2)),
    "reward-model": Workload(
        "reward model, 8 pairs x 64", "reward-model", prompts=8, generations=1, micro_batches=(2, 4)
    ),
    "distill": Workload("distillation from 360M, 16 x 64", "distill", prompts=16, generations=1),
    "ppo": Workload("PPO, 4 x 8 x 64", "ppo", micro_batches=()),
    "expert-iteration": Workload("expert iteration, 4 x 8 x 64", "expert-iteration", micro_batches=()),
    "evaluation": Workload(
        "evaluation, 64 x 1 x 32", "evaluation", prompts=64, generations=1, tokens=32, micro_batches=(32, 16, 64)
    ),
    "sampling": Workload("sampling beside vLLM, 8 x 8 x 128", "sampling", prompts=8, tokens=128, micro_batches=()),
    "to-target": Workload("the default task to 60%, seeds 0 to 2", "to-target", micro_batches=(8,)),
    "outside": Workload("all but the model, 512 x 8 x 128", "outside", "tiny", 512, tokens=128, micro_batches=()),
    "outside-turns": Workload(
        "all but the model, 3 turns of 128, 128 x 8", "outside", "tiny", 128, tokens=128, turns=3, micro_batches=()
    ),
    "help": Workload("`rlkit --help`", "help", micro_batches=()),
    "gpu-0.5b": replace(_GPU, description="0.5B, 16 x 16 x 512"),
    "gpu-0.5b-update": replace(_GPU, description="0.5B, update alone, 100-token prompts", method="update"),
    "gpu-0.5b-update-long": replace(
        _GPU,
        description="0.5B, update alone, 2,000-token prompts",
        method="update",
        prompt_tokens=2000,
        micro_batches=(16,),
    ),
    "gpu-7b": replace(_GPU_7B, description="7B with LoRA, 16 x 16 x 512"),
    "gpu-7b-update": replace(_GPU_7B, description="7B with LoRA, update alone, 100-token prompts", method="update"),
    "gpu-7b-update-long": replace(
        _GPU_7B,
        description="7B with LoRA, update alone, 2,000-token prompts, 4 x 16",
        method="update",
        prompts=4,
        prompt_tokens=2000,
        micro_batches=(2,),
    ),
    "tiny": Workload(
        "a check of the benchmark", model="tiny", prompts=2, generations=2, tokens=6, shortest=2, micro_batches=(2,)
    ),
    "tiny-update": Workload(
        "a check of the GPU's updates", "update", "tiny", 2, 2, tokens=4, prompt_tokens=60, lora=2, micro_batches=(2,)
    ),
}


def spread_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Costs nothing, and differs within every group."""
    return [zlib.crc32(repr(ids).encode()) / 2**32 + i % 2 for i, ids in enumerate(completion_ids)]


def times(step: Callable[[], object], count: int) -> list[float]:
    return timeit.repeat(step, "import gc; gc.enable()", repeat=count, number=1)


def read_gsm8k(source: str) -> list[dict[str, str]]:
    if Path(source).is_file():
        return [json.loads(line) for line in Path(source).read_text("utf-8").splitlines()]
    import datasets

    return list(datasets.load_dataset(source, "main", split="train"))


def text_of(tokens: int, problems: list[dict[str, str]], start: int, tokenizer: Any) -> str:
    """So many tokens of GSM8K's text, from the problem ``start`` on."""
    text = " ".join(problems[(start + i) % len(problems)]["question"] for i in range(tokens // 8 + 1))
    return tokenizer.decode(tokenizer.encode(text, add_special_tokens=False, verbose=False)[:tokens])


def make_rows(work: Workload, problems: list[dict[str, str]], tokenizer: Any) -> list[dict[str, Any]]:
    """The dataset, in the columns that both TRL and rlkit read."""
    opening = [{"role": "system", "content": text_of(work.system_tokens, problems, 500, tokenizer)}]
    opening = opening if work.system_tokens else []
    for example in problems[len(problems) - work.shots :]:
        opening += [
            {"role": "user", "content": example["question"]},
            {"role": "assistant", "content": example["answer"]},
        ]
    template = len(
        tokenizer.apply_chat_template([{"role": "user", "content": ""}], add_generation_prompt=True)["input_ids"]
    )
    rows = []
    for i in range(work.prompts):
        question = problems[i]["question"]
        if work.prompt_tokens:
            question = text_of(work.prompt_tokens - template, problems, 100 * i, tokenizer)
        row: dict[str, Any] = {"prompt": [*opening, {"role": "user", "content": question}]}
        answers = {"sft": ["completion"], "dpo": ["chosen", "rejected"], "reward-model": ["chosen", "rejected"]}
        for j, name in enumerate(answers.get(work.method, [])):
            row[name] = [
                {"role": "assistant", "content": text_of(work.tokens - 1, problems, 900 + 9 * i + 4 * j, tokenizer)}
            ]
        rows.append(row)
    return rows


def picture_rows(count: int) -> list[dict[str, Any]]:
    """Each with a picture of its own: 512 x 512 pixels in patches of random colours."""
    import numpy as np
    from PIL import Image

    patches = np.random.default_rng(0).integers(256, size=(count, 4, 4, 3), dtype=np.uint8)
    prompt = [{"role": "user", "content": "Describe this picture."}]
    return [{"prompt": prompt, "image": Image.fromarray(x.repeat(128, 0).repeat(128, 1))} for x in patches]


def prompt_ids(rows: list[dict[str, Any]], tokenizer: Any) -> list[list[int]]:
    return [tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"] for row in rows]


def given_completions(work: Workload) -> list[list[int]]:
    """For the update alone: random tokens, none of them special."""
    import numpy as np

    return np.random.default_rng(0).integers(100, 40000, (work.prompts * work.generations, work.tokens)).tolist()


def tool_result(problems: list[dict[str, str]], tokenizer: Any, episode: int, turn: int) -> str:
    """Differs between episodes, as a real tool's would. With the template's own tokens it has ``TOOL_TOKENS``."""
    return text_of(TOOL_TOKENS - 11, problems, 1000 + 7 * episode + turn, tokenizer)


def load_model(name: str, dtype: Any, device: str, train_vision: bool = False) -> Any:
    import torch
    import transformers

    torch.manual_seed(0)
    if name == VISION:
        model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype).to(device)
        for part in (model.model.vision_model, model.model.connector):
            part.requires_grad_(train_vision)
        return model
    if name not in SHAPES:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    with torch.device(device):
        config = transformers.AutoConfig.for_model(**SHAPES[name], eos_token_id=2, pad_token_id=2)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
