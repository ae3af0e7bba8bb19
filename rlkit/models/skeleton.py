"""A model's sizes, from its config alone."""

from __future__ import annotations

import copy
import os
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from rlkit.models.footprint import layer_bytes
from rlkit.models.loading import hub_options, is_adapter, keeps_its_class
from rlkit.models.lora import LoRA, SavedAdapter
from rlkit.models.multimodal import frozen_weights


class Counts(NamedTuple):
    """Numbers of parameters.

    Attributes:
        linear: The frozen ones that 4-bit loading quantises. Experts are not among them.
        sharded: The matrices of the layers, which ranks share out.
        tables: The trained embeddings.
        layer_bytes: See ``footprint.layer_bytes``.
        cached: The numbers in one token's keys and values.
    """

    trained: int
    frozen: int
    linear: int
    sharded: int
    tables: int
    layer_bytes: int
    cached: int


class Skeleton:
    """Builds the model on the meta device. ``lora`` says where an adapter goes; ``has_head`` is false for a scorer."""

    def __init__(
        self, config: Any, lora: LoRA | None = None, train_vision: bool = False, has_head: bool = True
    ) -> None:
        self.config, self.text, self.has_head = config, config.get_text_config(), has_head
        self._lora, self._train_vision = lora or LoRA(), train_vision
        self._counts: dict[tuple[int | None, torch.dtype], Counts] = {}
        self.adapter_rank: int | None = None
        stored = getattr(config, "quantization_config", None) or {}
        self.is_quantised = bool(stored) and stored.get("quant_method", "bitsandbytes") == "bitsandbytes"

    @classmethod
    def of(cls, name: str | os.PathLike[str], options: dict[str, Any], **settings: Any) -> Skeleton:
        """For a saved model or adapter. ``options`` are those of its ``from_pretrained``."""
        name, hub, rank = os.fspath(name), hub_options(options), None
        if is_adapter(name, **hub):
            saved = SavedAdapter(name, **hub).config
            name, hub, rank = saved.base_model_name_or_path, hub_options({"revision": saved.revision}), saved.r
        trust = bool(options.get("trust_remote_code"))
        skeleton = cls(AutoConfig.from_pretrained(name, trust_remote_code=trust, **hub), **settings)
        skeleton.adapter_rank = rank
        return skeleton

    def counts(self, lora_r: int | None, dtype: torch.dtype) -> Counts:
        """With an adapter of this rank, or with the saved one."""
        if (key := (self.adapter_rank or lora_r, dtype)) not in self._counts:
            self._counts[key] = self._count(*key)
        return self._counts[key]

    def _count(self, rank: int | None, dtype: torch.dtype) -> Counts:
        kind = AutoModelForImageTextToText if keeps_its_class(self.config, None) else AutoModelForCausalLM
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            model = kind.from_config(copy.deepcopy(self.config), trust_remote_code=False)
            for weight in frozen_weights(model, self._train_vision):
                weight.requires_grad_(False)
            if rank:
                replace(self._lora, r=rank).add_to(model, self._train_vision)
        head, weights = model.get_output_embeddings(), set(model.parameters())
        if not self.has_head:
            weights -= set(head.parameters()) - set(model.get_input_embeddings().parameters())
        layers = [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]
        trained = {weight for weight in weights if weight.requires_grad}
        sets = (
            trained,
            weights - trained,
            {x.weight for x in model.modules() if type(x) is nn.Linear and x is not head} - trained,
            {w for layer in layers for name, w in layer.named_parameters() if w.ndim > 1 and "lora_" not in name},
            {module.weight for module in model.modules() if isinstance(module, nn.Embedding)} & trained,
        )
        chosen = getattr(self.text, "num_experts_per_tok", None) or getattr(self.text, "top_k_experts", None) or 1
        sizes = [sum(weight.numel() for weight in some) for some in sets]
        return Counts._make([*sizes, layer_bytes(model, dtype, chosen), self._cached(model)])

    def _cached(self, model: Any) -> int:
        keys = [
            x for name, x in model.get_decoder().named_modules() if name.endswith("k_proj") and "linear" not in name
        ]
        if found := sum(getattr(layer, "out_features", 0) for layer in keys):
            return 2 * found
        heads = getattr(self.text, "num_attention_heads", None) or 1
        share = (getattr(self.text, "num_key_value_heads", None) or heads) / heads
        return int(2 * self.text.num_hidden_layers * self.text.hidden_size * share)
