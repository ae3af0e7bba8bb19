"""Pictures on a prefix tree: their features, their positions, and two-way attention within each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlkit.model_input import ModelInput
from rlkit.models.forward.attention import Layer
from rlkit.models.forward.tree import PrefixTree
from rlkit.models.forward.tree_attention import TreeAttention
from rlkit.models.vision.features import DEEP_FEATURES, DEEP_PLACES, Features
from rlkit.models.vision.tower import Encoded


class _Shown(NamedTuple):
    """A picture among the queries. ``path`` has the nodes from its row's start to its own end."""

    queries: slice
    path: Tensor
    features: Features


def tree_attention(
    tree: PrefixTree, device: torch.device, dtype: torch.dtype, body: Any, rows: Sequence[ModelInput], encoded: Encoded
) -> TreeAttention:
    """For a tree of the rows' keys, or of prefixes of them. No sequence, nor what is known of it, ends in a picture.

    Args:
        body: The twin that will be called with the result's ``inputs``. It is made to take pictures.
        rows: In the order of the tree's sequences.
        encoded: Their pictures.
    """
    if not encoded:
        return TreeAttention(tree, device, dtype)
    if getattr((decoder := body.get_decoder()).forward, "func", None) is not _with_pictures:
        decoder.forward = functools.partial(_with_pictures, decoder.forward)
    return _PictureAttention(tree, device, dtype, rows, encoded, body)


class _PictureAttention(TreeAttention):
    def __init__(
        self,
        tree: PrefixTree,
        device: torch.device,
        dtype: torch.dtype,
        rows: Sequence[ModelInput],
        encoded: Encoded,
        model: Any,
    ) -> None:
        super().__init__(tree, device, dtype)
        self._kinds = getattr(model.config.get_text_config(), "layer_types", None)
        self._ids = np.concatenate([np.array(rows[r.row].ids[r.known : r.length], np.int64) for r in tree.runs])
        axes = max((len(x.positions) for x in encoded.values() if x.positions is not None), default=1)
        self._rope = np.tile(tree.positions[tree.queries], (axes, 1))
        self._shown = list(self._place(rows, encoded))

    def _place(self, rows: Sequence[ModelInput], encoded: Encoded) -> Iterator[_Shown]:
        """Finds the pictures among the queries, and sets the RoPE positions."""
        for run in self.tree.runs:
            shift, first = 0, run.first_query - run.known
            for medium in (medium for medium in rows[run.row].media if medium.start < run.length):
                features, queries = encoded[medium.digest], slice(first + medium.start, first + medium.stop)
                if medium.start >= run.known:
                    if features.positions is not None:
                        self._rope[:, queries] = features.positions + medium.start + shift
                    path = torch.from_numpy(self.tree.index[run.row, : medium.stop]).to(self.device)
                    yield _Shown(queries, path, features)
                self._rope[:, max(queries.stop, run.first_query) : run.queries.stop] += features.shift
                shift += features.shift

    def inputs(self) -> dict[str, Any]:
        ids, rope = (torch.from_numpy(x).to(self.device) for x in (self._ids, self._rope))
        given = super().inputs() | {"input_ids": ids[None], "position_ids": rope[:, None] if rope[1:].numel() else rope}
        if self._shown:
            places = np.concatenate([shown.queries.start + shown.features.filled for shown in self._shown])
            values = torch.cat([shown.features.values.to(self.device) for shown in self._shown], 1)
            given["rlkit_pictures"] = torch.from_numpy(places).to(self.device), values
        return given

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        """Where a picture's tokens see ahead, they attend once more, and that replaces their causal result."""
        out, pieces, done = super().__call__(q, k, v, layer), [], 0
        for queries, path, features in self._shown:
            if (own := features.masks.get(self._kinds and self._kinds[layer.number], features.masks.get(None))) is None:
                continue
            earlier = torch.arange(len(path) - len(own), device=self.device)
            sees = torch.cat([earlier >= layer.first_seen(self.positions[queries, None]), own.to(self.device)], 1)
            keys, values = (x.index_select(2, path).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
            asking, keys, values = (x.to(out.dtype) for x in (q[:, :, queries], keys, values))
            again = F.scaled_dot_product_attention(asking, keys, values, sees, scale=layer.scale)
            pieces += [out[:, done : queries.start], again.transpose(1, 2).to(out.dtype)]
            done = queries.stop
        return torch.cat([*pieces, out[:, done:]], 1) if pieces else out


def _with_pictures(
    forward: Callable[..., Any], *args: Any, rlkit_pictures: tuple[Tensor, Tensor] | None = None, **given: Any
) -> Any:
    """The language model's ``forward``, with the features in the places of their placeholders."""
    if rlkit_pictures is not None:
        text, (places, values) = given["inputs_embeds"], rlkit_pictures
        embeddings, *deep = values.to(text.dtype)
        given["inputs_embeds"] = text.index_copy(1, places, embeddings[None])
        if deep:
            filled = text.new_zeros(text.shape[:2], dtype=torch.bool).index_fill_(1, places, True)
            given |= {DEEP_FEATURES: deep, DEEP_PLACES: filled}
    return forward(*args, **given)
