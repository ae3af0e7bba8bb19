"""Finds out, by trying, whether a model gives its own results on the fast path.

All is tried in float32, whatever the model is stored in: bfloat16's rounding is as large as some real differences.
"""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.models.forward.attention import IMPLEMENTATION, Layer
from rlkit.models.forward.cache_shape import CacheShape, ConvolutionShape, Name, ScanShape
from rlkit.models.forward.head import Head
from rlkit.models.forward.recurrence import Convolution, Scan, with_recurrence
from rlkit.models.forward.sparse_attention import SPARSE_KINDS, with_paths
from rlkit.models.forward.tree import PrefixTree
from rlkit.models.forward.tree_attention import TreeAttention
from rlkit.models.forward.tree_recurrence import TreeRecurrence
from rlkit.models.weights.twin import with_children
from rlkit.models.weights.view import Weights

ROWS = np.array([[3, 4, 5, 6, 7, 8, 9], [3, 4, 5, 9, 8, 7, 6]])
FAILURES = TypeError, AttributeError, KeyError, ValueError, IndexError, RuntimeError
"""What a model raises when it is called in a way that it does not support."""
_LIMIT = re.compile(r".*window(_size)?|attention_chunk_size|.*floor(_scale)?|index_topk|(indexer|token)_budget")
"""Settings that make attention change from some length on."""
_KINDS = {"full_attention", "sliding_attention", "chunked_attention", *SPARSE_KINDS, "mlp", "moe", "dummy"}
_KINDS |= {"linear_attention", "conv", "hybrid", "hybrid_sliding"}


@torch.no_grad()
def why_no_tree(body: Any, model: Any) -> str | None:
    """Why ``body``, which is ``model`` without its head, cannot run on a prefix tree; ``None`` if it can."""
    config = body.config.get_text_config()
    if kinds := set(getattr(config, "layer_types", None) or ()) - _KINDS:
        return f"it has {', '.join(sorted(kinds))} layers"
    tree = PrefixTree(list(ROWS))
    on_tree, missing = TreeRecurrence(tree), _layers_with_a_state(body)

    def recurrence(name: Name, work: Convolution | Scan) -> Tensor:
        missing[type(work)] -= 1
        return on_tree(name, work)

    try:
        inputs = TreeAttention(tree, body.device, torch.float32).inputs()
        got = with_short_limits(_fast(model, body))(**inputs | {"rlkit_recurrence": recurrence}, use_cache=False)[0]
        if max(missing.values()) > 0:  # Untrained, such a layer can change too little for a comparison to show.
            return "it has convolutions or scans of its own form"
        plain = with_short_limits(in_float32(model, body, _attn_implementation_internal="eager"))
        with _without_kernel_advice(body):
            expected = plain(input_ids=torch.tensor(ROWS, device=body.device), use_cache=False)[0]
    except NotImplementedError as error:
        return str(error)
    except FAILURES as error:
        return f"it does not take a custom attention function ({type(error).__name__}: {error})"
    # On a GPU, the kernels that transformers finds for a scan multiply in TF32.
    exact = not (got.is_cuda and _layers_with_a_state(body)[Scan])
    return None if close(got[0][tree.index], expected, exact) else "its results differ on a prefix tree"


@torch.no_grad()
def cache_shape(body: Any, model: Any) -> CacheShape | None:
    """What the fast path keeps of each token; ``None`` if a layer runs more than once."""
    seen: list[tuple[Name, Tensor]] = []
    states: list[tuple[Name, ConvolutionShape | ScanShape]] = []

    def record(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        seen.extend(zip(layer.names, (k, v), strict=True))
        return v.new_zeros(1, 1, q.shape[1], v.shape[3])

    def recurrence(name: Name, work: Convolution | Scan) -> Tensor:
        states.append((name, work.shape))
        return work.x if isinstance(work, Convolution) else work.v

    attention = TreeAttention(PrefixTree([ROWS[0, :1]]), body.device, torch.float32)
    attention.paths.keep = lambda name, x: seen.append((name, x))
    _fast(model, body)(
        **attention.inputs() | {"rlkit_attention": record, "rlkit_recurrence": recurrence}, use_cache=False
    )
    once = len(dict(seen)) == len(seen) and len(dict(states)) == len(states)
    return CacheShape(dict(seen), dict(states)) if once else None


@torch.no_grad()
def is_causal(model: Any) -> bool:
    """Whether a token's logits are the same whatever follows it. All that pads on the right relies on it."""
    view, ids = in_float32(model, model), torch.tensor(ROWS, device=model.device)
    whole, start = (view(input_ids=rows, use_cache=False).logits[:, :3] for rows in (ids, ids[:, :3]))
    return close(start, whole, exact=not ids.is_cuda) or not whole.isfinite().all()


def body_of(model: Any) -> Any:
    """``model`` without its output layer. Llama 4 has no such part, and gets a copy that shares all else."""
    if model.base_model is not model:
        return model.base_model
    head = model.get_output_embeddings()
    owner = next(module for module in model.modules() if head in module.children())
    return with_children(model, owner, {name: nn.Identity() if x is head else x for name, x in owner._modules.items()})


@torch.no_grad()
def find_head(model: Any) -> Head | None:
    """The model's output layer, if its logits are exactly ``Head`` applied to the last hidden state."""
    plain, seen = in_float32(model, model, merge=True), {}
    if type(plain.get_output_embeddings()) is not nn.Linear:
        return None

    def spread(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        """Large products, so that any cap or scale shows."""
        seen["input"] = inputs[0]
        seen["products"] = torch.linspace(-100, 100, output.shape[-1]).to(output).expand_as(output)
        return seen["products"].clone()

    plain.get_output_embeddings().register_forward_hook(spread)
    if model.base_model is model:
        seen["hidden"] = body_of(plain)(input_ids=torch.tensor(ROWS[:1], device=model.device), use_cache=False)[0]
    else:
        plain.base_model.register_forward_hook(lambda _, __, output: seen.update(hidden=output[0]))
    with _without_kernel_advice(model):
        logits = plain(input_ids=torch.tensor(ROWS[:1], device=model.device), use_cache=False).logits
    head = Head.of(model)
    if len(seen) == 3 and close(seen["input"], seen["hidden"]):
        return head if close(head.finish(seen["products"]), logits) else None
    return None


@contextlib.contextmanager
def _without_kernel_advice(model: Any) -> Iterator[None]:
    """``transformers`` warns once that its scan is slow without some GPU packages. On a CPU, they would not help."""
    logger = logging.getLogger("transformers.integrations.hub_kernels")
    disabled, logger.disabled = logger.disabled, logger.disabled or model.device.type == "cpu"
    try:
        yield
    finally:
        logger.disabled = disabled


def _layers_with_a_state(body: Any) -> dict[type, int]:
    """How many the text model has, by their weights."""
    text = getattr(body, "language_model", body)
    return {
        Convolution: sum(isinstance(module, nn.Conv1d) for module in text.modules()),
        Scan: sum("A_log" in module._parameters for module in text.modules()),
    }


def in_float32(model: Any, part: Any, **settings: Any) -> Any:
    return Weights(model, torch.float32).view(part, **settings)


def _fast(model: Any, body: Any) -> Any:
    view = in_float32(model, body, _attn_implementation_internal=IMPLEMENTATION)
    for module in view.modules():
        if forward := with_recurrence(module) or with_paths(module):
            module.forward = forward
    return view


def with_short_limits(view: Any) -> Any:
    """Windows, chunks and the like that end within the probe's rows, to show whether the fast path follows them."""
    for module in view.modules():
        for settings in (vars(module), vars(vars(module).get("config", module))):
            limits = [name for name, value in settings.items() if type(value) is int and _LIMIT.fullmatch(name)]
            settings.update({name: min(settings[name], 4) for name in limits})
    return view


def close(got: Tensor, expected: Tensor, exact: bool = True) -> bool:
    exact = exact and torch.get_float32_matmul_precision() == "highest"
    if got.shape != expected.shape:
        return False
    errors = (got.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    # The mean, because in TF32 rounding alone can send one token to another expert.
    return bool(errors.mean() <= (1e-4 if exact else 0.08))
