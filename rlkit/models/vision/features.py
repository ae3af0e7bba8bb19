"""What a picture is to the language model, read off the call that the whole model makes to it.

No architecture is named here. The model runs on one picture with a little text around it, up to its language model.
Whatever then differs from a call without the picture must be something that a prefix tree can repeat; if it is not,
``NotImplementedError`` says what it is.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers.modeling_layers import GradientCheckpointingLayer

from rlkit.chat import Processor
from rlkit.model_input import Media, ModelInput
from rlkit.models.forward.tree import Ids
from rlkit.models.vision.plain import arguments, text_token
from rlkit.models.weights.twin import with_children
from rlkit.pictures import Picture

DEEP_FEATURES, DEEP_PLACES = "deepstack_visual_embeds", "visual_pos_masks"
"""The language model's arguments for features that enter after its first layers."""
_REPEATED = ("inputs_embeds", "position_ids", "attention_mask", DEEP_FEATURES, DEEP_PLACES)
_MARGIN = 2


class Features(NamedTuple):
    """One picture.

    Attributes:
        filled: Which of its span's ``n`` tokens are placeholders, as indices.
        values: ``[levels, placeholders, H]``: their embeddings, and then what is added after each of the first layers.
        positions: For M-RoPE, ``[axes, n]``, counted from that of its first token.
        shift: What it adds to the RoPE positions of all later tokens.
        masks: ``[n, n]``, which of its tokens see which, for each type of layer in which they also see ahead. ``None``
            stands for all types.
    """

    filled: Ids
    values: Tensor
    positions: Ids | None
    shift: int
    masks: Mapping[str | None, Tensor]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + sum(mask.nbytes for mask in self.masks.values())


class Unsupported(Exception):
    """Not even the plain path would read this model's pictures rightly."""


class _Handed(Exception):
    """The language model was called, with these arguments."""


def without_layers(body: Any) -> Any:
    """``body`` without its language model's layers. All other modules, and all weights, are its own."""
    if (decoder := body.get_decoder()) is body:
        raise NotImplementedError("its language model is no part of its own")
    kept = {name: child for name, child in decoder._modules.items() if not isinstance(child, nn.ModuleList)}
    return with_children(body, decoder, kept)


class Reader:
    """Runs the vision tower of ``view``, a twin of ``without_layers`` that is the reader's to change."""

    def __init__(self, view: Any, processor: Processor, device: torch.device) -> None:
        self.view, self.processor, self.device = view, processor, device

        def hand_over(*args: Any, **given: Any) -> None:
            raise _Handed(given | dict(enumerate(args)))  # type: ignore[arg-type]

        view.get_decoder().forward = hand_over
        # Text is NaN, so whatever is finite comes from the picture alone.
        for table in {*view.get_decoder().modules(), view.get_input_embeddings()}:
            if isinstance(table, nn.Embedding):
                vars(table)["forward"] = functools.partial(_unknown, table.embedding_dim)

    def __call__(self, picture: Picture) -> Features:
        return self._read(picture, _MARGIN)

    def probe(self) -> None:
        """Try a small picture, in two places. Only its way to the language model counts, so few layers need run."""
        outputs: dict[Hashable, Any] = {}

        def once(kind: type, forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
            key = kind, *(x.shape for x in tree_leaves((args, options)) if isinstance(x, Tensor))
            return outputs[key] if key in outputs else outputs.setdefault(key, forward(*args, **options))

        for module in self.view.modules():
            if isinstance(module, GradientCheckpointingLayer):
                module.forward = functools.partial(once, type(module), module.forward)
        picture = Picture.of(np.random.default_rng(0).integers(256, size=(64, 256, 3), dtype=np.uint8))
        if not _same(self._read(picture, _MARGIN), self._read(picture, 2 * _MARGIN + 1)):
            raise NotImplementedError("a picture's features or positions depend on the text before it")

    def _read(self, picture: Picture, lead: int) -> Features:
        own, filler = self.processor.expansion(picture).ids, [text_token(self.processor)]
        span = slice(lead, lead + len(own))
        row = ModelInput(
            filler * lead + own + filler * _MARGIN, (Media(span.start, span.stop, picture.digest, picture),)
        )
        inputs = arguments(self.processor, row, self.device)
        if "cross_attention_mask" in inputs:
            raise Unsupported("its text reads them by cross-attention")
        filled = inputs["input_ids"][0] == self.processor.placeholder
        text, given = self._handed({"input_ids": inputs["input_ids"]}), self._handed(inputs)
        masks = self._masks(given.get("attention_mask"), span)
        for name in given.keys() - set(_REPEATED):
            if not _same(given[name], text.get(name)):
                raise NotImplementedError(f"its language model takes {name}")
        embeddings = given.get("inputs_embeds")
        if embeddings is None or not torch.equal(embeddings[0].isnan().all(1), ~filled):
            raise NotImplementedError("a picture's features do not simply replace its placeholders")
        values = torch.stack([embeddings[0, filled], *(x.to(embeddings.dtype) for x in given.get(DEEP_FEATURES) or ())])
        positions, shift = None, 0
        if not _same(given.get("position_ids"), text.get("position_ids")):
            positions, shift = _positions(given["position_ids"].flatten(0, -2).cpu().numpy(), span)
        return Features(filled[span].nonzero()[:, 0].cpu().numpy(), values, positions, shift, masks)

    def _handed(self, given: dict[str, Any]) -> dict[Any, Any]:
        try:
            self.view.forward(**given, use_cache=False)  # Not a call: the hooks are those of the whole model.
        except _Handed as handed:
            return handed.args[0]
        raise NotImplementedError("it does not call its language model")

    def _masks(self, given: Any, span: slice) -> dict[str | None, Tensor]:
        masks = {}
        for kind, mask in given.items() if isinstance(given, Mapping) else [(None, given)]:
            if mask is None or mask.ndim < 4:
                continue
            sees = (mask[0, 0] == 0 if mask.is_floating_point() else mask[0, 0]).cpu()
            if (ahead := sees.triu(1)).sum() != ahead[span, span].sum():
                raise Unsupported("its text attends to later tokens")
            if ahead.any():
                masks[kind] = sees[span, span].clone()
        if masks and getattr(self.view.config.get_text_config(), "attn_logit_softcapping", None):
            raise NotImplementedError("it has both a soft-cap and two-way attention")
        return masks


def _unknown(size: int, ids: Tensor) -> Tensor:
    return torch.full((*ids.shape, size), math.nan, device=ids.device)


def _positions(given: Ids, span: slice) -> tuple[Ids, int]:
    """The span's own positions, and the shift of what follows, from a row's ``[axes, T]``."""
    shifts = given - np.arange(given.shape[1])
    if shifts[:, : span.start].any() or (shifts[:, span.stop :] != shifts[0, -1]).any():
        raise NotImplementedError("its text does not have consecutive positions around a picture")
    return given[:, span] - span.start, int(shifts[0, -1])


def _same(a: Any, b: Any) -> bool:
    def equal(x: Any, y: Any) -> bool:
        if isinstance(x, Tensor | np.ndarray) and type(x) is type(y):
            x, y = torch.as_tensor(x), torch.as_tensor(y)
            return x.shape == y.shape and torch.allclose(x.float(), y.float(), equal_nan=True)
        return type(x) is type(y) and x == y

    first, second = tree_leaves(a), tree_leaves(b)
    return len(first) == len(second) and all(map(equal, first, second))
