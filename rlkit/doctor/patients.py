"""The models to examine: a user's own, or a small random one for each path."""

from __future__ import annotations

import functools
import importlib.util
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer

from rlkit.models import LoRA, Policy
from rlkit.models.loading import load_model, load_tokenizer
from rlkit.models.processors import with_processor

_EAGER: dict[str, Any] = {"attn_implementation": "eager", "experts_implementation": "eager"}
"""So that the oracle runs the architecture's own code."""
_TRAINED_LAYERS, _TRAINED_SIZE = 4, 2**20
"""Of a user's model, only the last layers' small weights get a gradient, so that the check fits where LoRA does."""

_SHAPE = {"vocab_size": 512, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_ATTENTION = {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 32}
_KINDS: dict[str, dict[str, Any]] = {
    "qwen3": _ATTENTION,
    "gpt_oss": _ATTENTION | {"sliding_window": 24, "num_local_experts": 4, "num_experts_per_tok": 3},
    "qwen3_5_text": _ATTENTION
    | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    "bloom": {},
}


class Patient(NamedTuple):
    """``compiles`` is whether to run even small operations compiled, as a GPU runs large ones."""

    name: str
    load: Callable[[], Policy]
    compiles: bool = False


def saved(name: str, device: torch.device, dtype: torch.dtype, **options: Any) -> Patient:
    def load() -> Policy:
        template, in_4bit = options.pop("chat_template", None), options.pop("load_in_4bit", False)
        tokenizer = load_tokenizer(name, template, **options)
        how = {"frozen": True, "load_in_4bit": in_4bit, "attn_implementation": "eager"}
        model = load_model(AutoModelForCausalLM, name, device, dtype, **how, **options).requires_grad_(False).eval()
        text = model.get_decoder()
        layers = [module for module in text.modules() if isinstance(module, GradientCheckpointingLayer)] or [text]
        for weight in (weight for layer in layers[-_TRAINED_LAYERS:] for weight in layer.parameters()):
            weight.requires_grad_(weight.is_floating_point() and weight.numel() <= _TRAINED_SIZE)
        return Policy(model, with_processor(tokenizer, model, name, None, None, template is not None, **options), dtype)

    return Patient(name, load, compiles=True)


def built_in(device: torch.device, dtype: torch.dtype) -> list[Patient]:
    def patient(name: str, kind: str, compiles: bool = False, dtype: torch.dtype = dtype, **how: Any) -> Patient:
        return Patient(name, functools.partial(_random, kind, device, dtype, **how), compiles)

    patients = [
        patient("dense (Qwen3)", "qwen3", compiles=True),
        patient("experts, sinks and windows (gpt-oss)", "gpt_oss"),
        patient("layers with a state (Qwen3.5)", "qwen3_5_text"),
        patient("the plain path (Bloom)", "bloom"),
    ]
    if dtype != torch.float32:
        patients.append(patient("experts in float32", "gpt_oss", dtype=torch.float32))
    if importlib.util.find_spec("peft"):
        patients.append(patient("LoRA, with checkpointing", "qwen3", lora=LoRA(8), gradient_checkpointing=True))
        if importlib.util.find_spec("bitsandbytes"):
            patients.append(patient("QLoRA", "qwen3", lora=LoRA(8), load_in_4bit=True))
    return patients


@torch.no_grad()
def _random(kind: str, device: torch.device, dtype: torch.dtype, **how: Any) -> Policy:
    """Saved and loaded, as a user's model is. Its values are bfloat16's, as published ones are."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_SHAPE, **_KINDS[kind]))
    for name, weight in model.named_parameters():
        if name.endswith(("A_log", "dt_bias")):  # A slow decay, so that a state matters.
            weight.normal_(-1.0, 0.3)
        else:  # Far from uniform, so that a wrong key or a missing term shows.
            weight += torch.randn_like(weight) * (1.0 if name.endswith("sinks") else 0.1)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        model.bfloat16().save_pretrained(folder)
        model = load_model(AutoModelForCausalLM, folder, device, dtype, **how, **_EAGER).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.copy_(0.02 * torch.randn(weight.shape))
    return Policy(model, dtype=dtype)
