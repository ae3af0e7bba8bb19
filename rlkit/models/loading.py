"""Loads ``transformers`` models and puts their weights in the formats that training needs."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
)
from transformers.utils import cached_file

from rlkit.errors import InputError, expect
from rlkit.models.lora import LoRA, SavedAdapter, unwrap
from rlkit.models.machine import choose_dtype
from rlkit.models.multimodal import frozen_weights, tower_weights
from rlkit.models.weights import quantisation

QUANTISATION_FILE = "quantization_config.json"
"""Beside an adapter: how its model was quantised while it was trained."""
OVERRIDES_FILE = "config_overrides.json"
"""Beside an adapter: the settings that its model was loaded with, in the place of its own."""
_HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only")


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those that say where to find a model's files."""
    return {key: options[key] for key in _HUB_OPTIONS if options.get(key) is not None}


def find_file(name: str, file: str, **hub: Any) -> str | None:
    """The local path of a model's file, if the model has one."""
    quiet = {f"_raise_exceptions_for_{x}": False for x in ("missing_entries", "connection_errors", "gated_repo")}
    return cached_file(name, file, **quiet, **hub)


def is_adapter(name: str, **hub: Any) -> bool:
    return find_file(name, "adapter_config.json", **hub) is not None


def load_tokenizer(name: str | os.PathLike[str], chat_template: str | None = None, **options: Any) -> Any:
    """The model's tokenizer; for an adapter that has none, its base model's. ``options`` are the model's."""
    name, hub = os.fspath(name), hub_options(options)
    with _explained(name):
        if (saved := find_file(name, "adapter_config.json", **hub)) and not find_file(
            name, "tokenizer_config.json", **hub
        ):
            config = json.loads(Path(saved).read_bytes())
            name, hub = config["base_model_name_or_path"], _of_base(hub, config.get("revision"))
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=bool(options.get("trust_remote_code")), **hub)
    if chat_template is not None:
        tokenizer.chat_template = _read_template(chat_template)
    return tokenizer


def describe(name: str, **options: Any) -> tuple[bool, torch.dtype]:
    """Whether a saved model or adapter gives scores and not tokens, and the dtype that holds its weights exactly."""
    hub = hub_options(options)
    with _explained(name):
        if is_adapter(name, **hub):
            adapter = SavedAdapter(name, **hub)
            scores, dtypes = adapter.scores, adapter.dtypes
        else:
            config = AutoConfig.from_pretrained(name, trust_remote_code=bool(options.get("trust_remote_code")), **hub)
            scores, dtypes = "SequenceClassification" in str(config.architectures), {config.dtype}
    return scores, dtypes.pop() if dtypes in ({torch.bfloat16}, {torch.float16}) else torch.float32


def load_model(
    kind: Any,
    name: str | os.PathLike[str],
    device: torch.device,
    dtype: torch.dtype,
    lora: LoRA | None = None,
    *,
    frozen: bool = False,
    on_host: bool = False,
    load_in_4bit: bool = False,
    gradient_checkpointing: bool = False,
    train_vision: bool = False,
    **options: Any,
) -> Any:
    """Load with the auto class ``kind``. What stays frozen is stored in ``dtype``, or quantised.

    ``frozen`` freezes all. ``on_host`` leaves on the CPU a model that can be moved later, which a quantised one cannot.
    """
    if lora is not None:
        expect(lora, "add_to", "lora=rlkit.LoRA(r, alpha, target_modules)")
    name, hub = os.fspath(name), hub_options(options)
    options = {key: value for key, value in options.items() if key not in _HUB_OPTIONS}
    trust = {"trust_remote_code": bool(options.pop("trust_remote_code", False))}
    bits = options.pop("quantization_config", None) or (quantisation.four_bit(dtype) if load_in_4bit else None)
    with _explained(name):
        overrides: dict[str, Any] = {}
        base, adapter = name, SavedAdapter(name, **hub) if is_adapter(name, **hub) else None
        if adapter:
            _check_adapter(adapter, kind, lora)
            if bits is None and (file := find_file(name, QUANTISATION_FILE, **hub)):
                bits = BitsAndBytesConfig.from_dict(json.loads(Path(file).read_bytes()))
            if file := find_file(name, OVERRIDES_FILE, **hub):
                overrides = json.loads(Path(file).read_bytes())
            base, hub = adapter.config.base_model_name_or_path, _of_base(hub, adapter.config.revision)
        given = {"return_unused_kwargs": True, "name_or_path": base} | trust | hub | options
        config, rest = (
            (options.pop("config"), options) if "config" in options else AutoConfig.from_pretrained(base, **given)
        )
        # Only the model's own settings: a downloaded file must not choose kernels or code.
        known = config.to_dict().keys() - {"auto_map", "quantization_config", "dtype"}
        overrides = {key: x for key, x in (overrides | options).items() if key in known and not key.startswith("_")}
        config.update({key: x for key, x in overrides.items() if key not in options})
        options = {key: value for key, value in options.items() if key in rest}
        if (
            kind is not AutoModelForCausalLM
            and type(config) not in kind._model_mapping
            and not trust["trust_remote_code"]
        ):
            raise InputError(
                f"transformers has no sequence classifier for {config.model_type}, so {name} cannot be a reward model "
                "or a separate critic. Choose a model of another family."
            )
        if quantised := quantisation.stays_quantised(config, bits, base):
            own = hasattr(config, "quantization_config")
            options = {"device_map": {"": device}} | options | ({} if own else {"quantization_config": bits})
        if kind is AutoModelForCausalLM and keeps_its_class(config, adapter):
            kind = AutoModelForImageTextToText
        options |= {"config": config, "dtype": dtype if adapter or lora or frozen or quantised else torch.float32}
        model, report = kind.from_pretrained(base, output_loading_info=True, **trust, **hub, **options)
    if frozen and not adapter and (missing := sorted(report["missing_keys"])):
        raise InputError(
            f"{name} has no weights for {missing[0]}, so as a {type(model).__name__} it would score at random."
        )
    frozen |= quantised
    # An adapter records this, and may be opened from another folder.
    model.name_or_path = os.path.abspath(base) if os.path.isdir(base) else base
    model.hub_options, model.config_overrides = hub, overrides
    for weight in model.parameters() if frozen else frozen_weights(model, train_vision):
        weight.requires_grad_(False)
        if not frozen:  # Not a module's to, which would also round buffers such as RoPE's frequencies.
            weight.data = weight.data.to(dtype)
    if not (quantised or on_host):
        model.to(device)
    if gradient_checkpointing:
        # transformers is renaming this method; the supported versions span both names.
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    if adapter:
        model = adapter.put_on(model)
        for weight in frozen_weights(unwrap(model), train_vision):
            weight.requires_grad_(False)
    elif lora:
        model = lora.add_to(model, train_vision)
        model.active_peft_config.revision = hub.get("revision")
    if train_vision and not any(weight.requires_grad for weight in tower_weights(unwrap(model))):
        raise InputError(
            f"train_vision finds nothing to train in {name}. It needs a model with a vision tower and, with LoRA, an "
            'adapter that reaches that tower, such as a new one on "all-linear".'
        )
    return model


def prepare_weights(model: Any, dtype: str | torch.dtype | None) -> torch.dtype:
    """Put the trainable weights in fp32, in place, and return the format for matrix products."""
    if dtype is None:
        dtype = torch.bfloat16 if model.dtype == torch.bfloat16 else torch.float32
    dtype = choose_dtype(dtype, model.device)
    for weight in model.parameters():
        wide = weight.requires_grad or weight.dtype != dtype
        if wide and weight.is_floating_point() and not quantisation.is_quantised(weight):
            weight.data = weight.data.float()
    return dtype


def keeps_its_class(config: Any, adapter: SavedAdapter | None) -> bool:
    """Whether to load a multimodal model whole. ``AutoModelForCausalLM`` would drop the vision tower of some."""
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or config.is_encoder_decoder:
        return False
    whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)].__name__ in (config.architectures or ())
    return type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or (whole and (adapter is None or adapter.is_multimodal))


def _check_adapter(adapter: SavedAdapter, kind: Any, lora: LoRA | None) -> None:
    if lora:
        raise InputError(f"{adapter.name} is an adapter, and goes on training as it is. Leave the LoRA settings out.")
    if (scores := adapter.scores) == (kind is AutoModelForCausalLM):
        has, wanted = ("a reward model", "a language model")[:: 1 if scores else -1]
        raise InputError(
            f"{adapter.name} is an adapter of {has}, and {wanted} is needed here."
            + ("" if scores else f" Merge it first: rlkit export {adapter.name} --merge --output FOLDER")
        )


def _of_base(hub: dict[str, Any], revision: str | None) -> dict[str, Any]:
    """An adapter's revision and subfolder are not its base model's."""
    return hub_options(hub | {"subfolder": None, "revision": revision})


def _read_template(source: str) -> str:
    """A Jinja file, the template itself, or a model whose template to take."""
    if "{{" in source or "{%" in source:
        return source
    try:
        is_file = os.path.isfile(source) or source.endswith(".jinja")
        template = (
            Path(source).read_text("utf-8-sig")
            if is_file
            else AutoTokenizer.from_pretrained(source, trust_remote_code=False).chat_template
        )
    except (OSError, ValueError) as error:
        raise InputError(f'The chat template "{source}" is neither a UTF-8 file nor a model. {error}') from error
    if not template:
        raise InputError(f"{source} has no chat template.")
    return template


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f'Cannot load the model "{name}". Give a hub id or a model\'s folder. {error}') from error
