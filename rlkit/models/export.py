"""Writes a model as ``transformers``, peft and vLLM open it, with the very weights that rlkit computes with."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from rlkit.models.loading import OVERRIDES_FILE, QUANTISATION_FILE, find_file
from rlkit.models.multimodal import is_multimodal
from rlkit.models.weights.view import Weights, named_values, places

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PROCESSOR_FILES = [
    f"{kind}_config.json" for kind in ("processor", "preprocessor", "video_preprocessor", "audio_tokenizer")
]


def processor_files(model: Any) -> dict[str, bytes]:
    """What a multimodal checkpoint has beside its weights and its tokenizer."""
    if not is_multimodal(model.config):
        return {}
    return {name: path.read_bytes() for name in _PROCESSOR_FILES if (path := _source_file(model, name))}


def write_adapter(model: Any, weights: Weights, folder: Path) -> None:
    """``model`` is peft's."""
    model.save_pretrained(folder, state_dict=adapter_state(model, weights))
    if bits := getattr(weights.model.config, "quantization_config", None):
        (folder / QUANTISATION_FILE).write_text(bits.to_json_string(use_diff=False))
    if overrides := getattr(weights.model, "config_overrides", None):
        (folder / OVERRIDES_FILE).write_text(json.dumps(overrides))


def adapter_state(model: Any, weights: Weights) -> dict[str, Tensor]:
    """The ``state_dict`` of peft's ``model``, with the trained weights rounded."""
    names = weights.names()
    state = model.state_dict(keep_vars=True)
    return {key: weights.value(x, names[x]) if x.requires_grad else x.detach() for key, x in state.items()}


def write_model(weights: Weights, folder: Path, **settings: Any) -> None:
    """The whole model, with any adapter added in and nothing quantised. ``settings`` go into its config."""
    users = places(model := stock_view(weights, **settings))
    stores: dict[nn.Module, dict[str, Any]] = {module: dict.fromkeys(module._parameters) for module in model.modules()}
    for name, value in named_values(model):
        weight = nn.Parameter(value.cpu(), requires_grad=False)
        for module, key in users[name]:
            stores[module][key] = weight
    for module, store in stores.items():
        module._parameters = store
    model.save_pretrained(folder)
    _copy_unloaded_weights(weights.model, folder)


def stock_view(weights: Weights, **settings: Any) -> Any:
    """A view with the adapter merged, whose config and conversions describe it as it now is."""
    view = weights.view(merge=True, **settings)
    view.config = config = copy.deepcopy(view.config)
    if is_untied(view):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    vars(config).pop("quantization_config", None)
    vars(view).pop("hf_quantizer", None)
    steps = [x for step in getattr(view, "_weight_conversions", None) or () for x in getattr(step, "operations", ())]
    if any(".integrations." in type(step).__module__ for step in steps):  # A quantiser's, which saving would undo.
        view._weight_conversions = None
    return view


def is_untied(view: Any) -> bool:
    """Whether the config ties the embeddings and the head, but an adapter has made them differ."""
    tables = view.get_input_embeddings(), view.get_output_embeddings()
    tied = any(getattr(x, "tie_word_embeddings", False) for x in (view.config, view.config.get_text_config()))
    return tied and None not in tables and len({table._parameters.source("weight") for table in tables}) == 2


def _copy_unloaded_weights(model: Any, folder: Path) -> None:
    """Add the checkpoint's layers for multi-token prediction, which ``transformers`` does not load, as a shard."""
    patterns = "|".join(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())
    if not (patterns and model.can_generate()):
        return
    depth, written, found = (
        getattr(model.config.get_text_config(), "num_hidden_layers", 0),
        _shards(folder.joinpath),
        {},
    )
    source = _shards(lambda name: _source_file(model, name, local_files_only=True))
    for key, path in source.items():
        past_the_last = (layer := re.search(r"\.layers\.(\d+)\.", key)) and int(layer[1]) >= depth
        if re.search(patterns, key) and ("mtp" in key or past_the_last) and key not in written:
            with safe_open(path, "pt") as file:
                found[key] = file.get_tensor(key)
    if not found or any(weight.element_size() == 1 for weight in found.values()):  # The export is not quantised.
        return
    count = len(set(written.values())) + 1
    extra = f"model-{count:05}-of-{count:05}.safetensors"
    save_file(found, folder / extra, {"format": "pt"})
    if (folder / _WEIGHTS).exists():  # It would be read in the place of the index.
        written = dict.fromkeys(written, (folder / _WEIGHTS).rename(folder / "model-00001-of-00002.safetensors"))
    names = {key: path.name for key, path in written.items()} | dict.fromkeys(found, extra)
    size = sum((folder / name).stat().st_size for name in set(names.values()))
    (folder / _INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": names}))


def _shards(find: Callable[[str], Path | None]) -> dict[str, Path]:
    """The file of each weight of a checkpoint, whose files ``find`` locates."""
    if (single := find(_WEIGHTS)) and single.exists():
        with safe_open(single, "pt") as file:
            return dict.fromkeys(file.keys(), single)
    names = json.loads(index.read_bytes())["weight_map"] if (index := find(_INDEX)) else {}
    paths = {name: find(name) for name in set(names.values())}
    return {key: path for key, name in names.items() if (path := paths[name])}


def _source_file(model: Any, name: str, **hub: Any) -> Path | None:
    try:
        path = model.name_or_path and find_file(model.name_or_path, name, **getattr(model, "hub_options", {}) | hub)
    except OSError:  # A model that was built in Python may have any name.
        return None
    return Path(path) if path else None
