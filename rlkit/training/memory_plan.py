"""What a run will hold on its device, worked out before any weight is loaded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from rlkit.engines.local.slots import bucket
from rlkit.models import footprint
from rlkit.models.forward import head
from rlkit.models.skeleton import Counts, Skeleton

USABLE = 0.9
"""The share of a device that is left by its driver and by gaps between tensors."""
_NF4 = 0.516
"""Bytes for a weight, with its share of the scales."""
_EXACT = {"weights", "gradients", "optimiser", "rounded copy", "engine's copy", "reference"}


@dataclass(frozen=True)
class Setup:
    """All that decides a run's memory. The last fields are the recipes' flags.

    Attributes:
        device: Its type, such as ``"cuda"``.
        memory: Its bytes.
        prompts: In a step. Each has ``rows_per_prompt`` rows, of ``prompt_length`` and ``completion_length`` tokens.
        critic: A second trained model.
        teacher: A frozen one.
        engine: ``"local"`` or ``"vllm"``, if one samples on this device.
        overlaps: Whether it samples during the update.
    """

    model: Skeleton
    device: str
    memory: int
    dtype: torch.dtype
    prompts: int = 8
    rows_per_prompt: int = 1
    prompt_length: int = 128
    completion_length: int = 256
    reference: bool = False
    critic: Skeleton | None = None
    teacher: Skeleton | None = None
    engine: str | None = None
    overlaps: bool = False
    ranks: int = 1
    lora_r: int | None = None
    load_in_4bit: bool = False
    optim: str = "adamw_torch"
    gradient_checkpointing: bool = False
    token_budget: int | None = None
    engine_memory_gb: float | None = None

    @property
    def row(self) -> int:
        return self.prompt_length + self.completion_length


class Plan(NamedTuple):
    """``phases`` has the bytes of each part while sampling and in the update. A pass holds ``tokens``."""

    phases: dict[str, Counter[str]]
    tokens: int
    memory: int

    @property
    def peak(self) -> int:
        return max(parts.total() for parts in self.phases.values())

    @property
    def fits(self) -> bool:
        return self.peak <= USABLE * self.memory

    @property
    def is_hopeless(self) -> bool:
        """Whether it would not fit even if all that is estimated were half as large, as with short rows."""
        sizes = ([x if name in _EXACT else x / 2 for name, x in parts.items()] for parts in self.phases.values())
        return max(map(sum, sizes)) > self.memory

    def __str__(self) -> str:
        lines = [f"Memory plan: {self.peak / 1e9:.1f} of {self.memory / 1e9:.1f} GB, at {self.tokens:,} tokens a pass."]
        for phase, parts in self.phases.items():
            shown = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in parts.items() if size >= self.peak / 200)
            lines.append(f"  {phase} {parts.total() / 1e9:.1f}: {shown}")
        return "\n".join(lines)


def plan(setup: Setup) -> Plan:
    """With the token budget that the learner will end up with: it halves one that does not fit."""
    models = [(x, x.counts(setup.lora_r, setup.dtype)) for x in (setup.model, setup.critic) if x is not None]
    held = sum((_of_model(setup, *model) for model in models), Counter[str]())
    per_token = [footprint.token_bytes(x.text, n.layer_bytes, setup.gradient_checkpointing) for x, n in models]
    trained = held["weights"] + held["gradients"] + held["optimiser"]
    tokens = setup.token_budget or footprint.token_budget(
        setup.device, setup.dtype, setup.row, setup.memory, trained, per_token[0]
    )
    in_step = -(-setup.prompts // setup.ranks) * (setup.prompt_length + setup.rows_per_prompt * setup.completion_length)
    tokens = max(setup.row, min(tokens, in_step))
    counts, size = models[0][1], setup.dtype.itemsize
    if setup.teacher:
        held["weights"] += sum(setup.teacher.counts(None, setup.dtype)[:2]) * size
    if setup.reference:  # Shards stay in float32.
        held["reference"] = counts.trained * size if setup.ranks == 1 else 4 * _own(setup, counts)[0]
    engine, stays = _of_engine(setup, counts)
    resting = Counter({name: x for name, x in held.items() if name not in ("gradients", "rounded copy")})
    while True:
        update = held + stays + _of_pass(setup, counts, tokens, sum(per_token))
        if update.total() <= USABLE * setup.memory or tokens == setup.row:
            return Plan(({"sampling": resting + engine} if engine else {}) | {"update": update}, tokens, setup.memory)
        tokens = max(setup.row, tokens // 2)


def remedies(setup: Setup) -> list[dict[str, Any]]:
    """Sets of flags with which the run fits: the least change for all weights, for LoRA and for QLoRA, up to two."""
    lora = {} if setup.lora_r or setup.model.adapter_rank else {"lora_r": 16}
    methods: list[dict[str, Any]] = [{}, *[lora] * bool(lora), lora | {"load_in_4bit": True}]
    found = []
    for method in methods:
        options = (method | flags for flags in _savings(replace(setup, **method)))
        if flags := next((flags for flags in options if plan(replace(setup, **flags)).fits), None):
            found.append(flags)
    return found[:2]


def _savings(setup: Setup) -> Iterator[dict[str, Any]]:
    """Ever more of the flags that cost only speed, and then 8-bit moments."""
    now = setup.engine_memory_gb or setup.memory / 4e9
    engines = [{}, *({"engine_memory_gb": round(now / n, 1)} for n in (2, 4) if setup.engine and now / n >= 0.5)]
    recomputed: list[dict[str, Any]] = [{}] + [{"gradient_checkpointing": True}] * (not setup.gradient_checkpointing)
    optims: list[dict[str, Any]] = [{}] + [{"optim": "adamw_8bit"}] * (setup.optim != "adamw_8bit" and setup.ranks == 1)
    yield from (a | b | c for a in optims for b in engines for c in recomputed)


def _own(setup: Setup, counts: Counts) -> tuple[int, int]:
    """A rank's trained and frozen parameters."""
    others = counts.sharded - counts.sharded // setup.ranks
    if counts.trained >= counts.sharded:
        return counts.trained - others, counts.frozen
    return counts.trained, counts.frozen - (0 if setup.load_in_4bit else others)


def _of_model(setup: Setup, model: Skeleton, counts: Counts) -> Counter[str]:
    (trained, frozen), size = _own(setup, counts), setup.dtype.itemsize
    quantised = counts.linear if setup.load_in_4bit or model.is_quantised else 0
    moments = 8 * trained if setup.optim == "adamw_torch" else 2.03 * trained + 6 * counts.tables
    return Counter(
        {
            "weights": int(4 * trained + size * (frozen - quantised) + _NF4 * quantised),
            "gradients": 4 * trained,
            "optimiser": int(moments),
            "rounded copy": size * trained * (size < 4),
        }
    )


def _of_engine(setup: Setup, counts: Counts) -> tuple[Counter[str], Counter[str]]:
    """What it holds while it samples, and during the update."""
    if setup.engine is None:
        return Counter(), Counter()
    size, is_local = setup.dtype.itemsize, setup.engine == "local"
    on_gpu, prompts = setup.device != "cpu", -(-setup.prompts // setup.ranks)
    shares_frozen = is_local and on_gpu and (setup.ranks == 1 or setup.load_in_4bit)
    copy = Counter({"engine's copy": size * (counts.trained + counts.frozen * (not shares_frozen))})
    budget = int(setup.engine_memory_gb * 1e9) if setup.engine_memory_gb else setup.memory // 4
    if not is_local:
        whole = copy + Counter({"KV cache": budget if on_gpu or setup.engine_memory_gb else 2**31})
        return whole, Counter() if on_gpu and not setup.overlaps else whole
    token, rows = size * counts.cached, min(prompts * setup.rows_per_prompt, 1024)
    wanted = token * (bucket(prompts) * bucket(setup.prompt_length) + bucket(rows) * bucket(setup.completion_length))
    stores = min(wanted, budget * 2 // 3)
    read = prompts * setup.prompt_length * stores // wanted if wanted else 0
    prefill = min(read, 32768 if setup.device == "cuda" else 2048) * (token + counts.layer_bytes)
    logits = 8 * rows * setup.model.text.vocab_size
    whole = copy + Counter({"KV cache": stores + token * read, "workspace": max(prefill, logits)})
    return whole, whole if setup.overlaps else copy if on_gpu else Counter()


def _of_pass(setup: Setup, counts: Counts, tokens: int, per_token: int) -> Counter[str]:
    """The logits, the layer that the backward pass is in, and the embeddings' gradient come one after the other."""
    text, completions = setup.model.text, setup.rows_per_prompt * setup.completion_length
    scored = max(setup.completion_length, tokens * completions // (setup.prompt_length + completions))
    logits = head.scoring_bytes(scored * text.vocab_size * setup.model.has_head, setup.device, setup.memory)
    layer = tokens * counts.layer_bytes * (2 if setup.gradient_checkpointing else 1)
    kept = tokens * per_token - layer
    if setup.device == "mps" or (setup.device == "cuda" and setup.dtype != torch.bfloat16):  # Scores, without flash.
        layer += 16 * getattr(text, "num_attention_heads", 1) * min(1024, setup.row // 2) * (setup.row // 2)
    return Counter({"activations": kept, "workspace": max(logits, layer, 4 * counts.tables - kept)})
