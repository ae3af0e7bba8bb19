"""Runs a ``transformers`` model over the rows of a batch, each shared token once."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlkit.chat import Processor
from rlkit.data import row_media
from rlkit.data.media import padded_inputs
from rlkit.distributed import ranks
from rlkit.distributed.sharding import is_sharded
from rlkit.errors import InputError
from rlkit.model_input import ModelInput
from rlkit.models.forward.attention import IMPLEMENTATION, Attention
from rlkit.models.forward.fused import fuse
from rlkit.models.forward.probe import cache_shape, why_no_tree
from rlkit.models.forward.recurrence import Recurrence
from rlkit.models.forward.routing import Routers, find_routers, replay_on_tree, replay_padded
from rlkit.models.forward.tree import Ids, PrefixTree
from rlkit.models.forward.tree_attention import TreeAttention
from rlkit.models.forward.tree_recurrence import TreeRecurrence
from rlkit.models.forward.trunk import Trunk
from rlkit.models.vision.plain import plain_arguments
from rlkit.models.vision.tower import Encoded, Tower
from rlkit.models.vision.tree import tree_attention
from rlkit.models.weights.view import Weights

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class States:
    """A forward pass.

    Attributes:
        hidden: ``[nodes, H]``, the last layer's output.
        index: ``[N, T]``, the node that each token is; 0 where it was not computed.
        outputs: What the model returned, for each call. If it was given options, their tokens, flattened and
            joined, are the nodes.
    """

    hidden: Tensor
    index: Tensor
    outputs: list[Any]

    def before(self, mask: Tensor) -> Tensor:
        """``[S]``: for each token of ``mask`` ``[N, T]``, the node that predicts it. This is the one shift."""
        rows, positions = mask.to(self.index.device).nonzero(as_tuple=True)
        return self.index[rows, positions - 1]


class Backbone:
    """The forward pass that policies, critics and reward models share.

    Args:
        body: A model without its head (``model.base_model``).
        weights: Those of the whole model, with the format of matrix products.
        processor: For a model that takes pictures.
        plain: A reason to keep to the plain path: padded rows through the unchanged model.

    Attributes:
        fast: Whether rows are laid out as a prefix tree.
        fast_pictures: Whether that also holds for rows with pictures.
        tower: Gives the features of pictures.
        cache_shape: What the layers keep of each token, if that can be kept from one pass for another.
        routers: Those of a mixture of experts, if their choices can be recorded and replayed.
        takes_trunks: Whether a learner's passes may share a prefix.
        accumulating: Whether ``accumulate`` is open, so that gradients go nowhere but to the weights' ``grad``.
        rope_limit: For dynamic and long RoPE, the length past which a row's tokens depend on its length.
        context_length: The longest row that can be sampled, if there is a limit.
        vocabulary: How many tokens the model can read.
    """

    def __init__(
        self, body: Any, weights: Weights, processor: Processor | None = None, plain: str | None = None
    ) -> None:
        self.body, self.weights, self.dtype = body, weights, weights.dtype
        self.tower = Tower(body, weights, processor)
        for_pictures = self.tower.why_no_tree() if processor else None  # On any path: it also finds what to refuse.
        plain = plain or why_no_tree(body, weights.model)
        self.fast = plain is None
        if plain:
            logger.warning("%s takes the plain path, which is slower: %s.", type(body).__name__, plain)
        elif plain := for_pictures:
            logger.warning("Pictures take the plain path in %s, which is slower: %s.", type(body).__name__, plain)
        self.fast_pictures = plain is None
        self.cache_shape = cache_shape(body, weights.model) if self.fast else None
        self.takes_trunks = self.cache_shape is not None
        self.routers = find_routers(body, weights.model)
        self.accumulating = False
        self._trunk: Trunk | None = None
        config = body.config.get_text_config()
        self.rope_limit = _rope_limit(config)
        self.context_length: int | None = self.rope_limit or getattr(config, "max_position_embeddings", None)
        self.vocabulary = body.get_input_embeddings().weight.shape[0]

    def takes_tree(self, batch: TensorDict) -> bool:
        """Whether ``fast`` holds for these rows, with their pictures."""
        return self.fast and (self.fast_pictures or not any(row_media(batch)))

    def holding_pictures(self) -> contextlib.AbstractContextManager[None]:
        """``Tower.holding``, unless each pass must have its whole graph."""
        return self.tower.holding() if self.takes_trunks else contextlib.nullcontext()

    def read(self, batch: TensorDict, *, to_end: bool = False, replay: bool = False, **options: Any) -> States:
        """Compute what predicts the sampled tokens or, with ``to_end``, every token. ``options`` go to the model.

        With ``replay``, a mixture takes the batch's recorded experts.
        """
        routers = self.routers if replay else None
        ids, lengths = batch["tokens", "id"].cpu().numpy(), batch["length"].cpu().numpy()
        if ids.max() >= self.vocabulary:
            raise InputError(
                f"The batch has token id {ids.max()}, but the model only {self.vocabulary} tokens. "
                "It was made with another tokenizer."
            )
        alone = self.rope_limit is not None and lengths.max() > self.rope_limit
        if not (to_end or alone):
            lengths = needed_lengths(batch)
        rows = [row.head(n) for row, n in zip(padded_inputs(batch), lengths, strict=True)]
        if media := [medium for row in rows for medium in self.tower.checked(row).media]:
            alone = alone or not self.fast_pictures
        device = self.body.device
        with self.weights.kept(), torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32):
            if self.fast and not alone:
                hidden, outputs, index = self._tree(rows, self.tower.encode(media), routers, options)
            else:
                outputs, index = self._plain([[row] for row in rows] if alone else [rows], routers, options)
                hidden = [output[0].flatten(0, 1) for output in outputs]
        index = np.pad(index, ((0, 0), (0, ids.shape[1] - index.shape[1])))
        return States(torch.cat(hidden) if hidden[1:] else hidden[0], torch.from_numpy(index).to(device), outputs)

    @contextlib.contextmanager
    def accumulate(self, prefix: Sequence[int] = ()) -> Iterator[None]:
        """For passes that each end in ``backward()``. They compute ``prefix`` once; its backward pass comes last.

        So all passes with a gradient must use the same weights. With a prefix, ``torch.autograd.grad`` would miss its
        share, and raises ``PartialGradient``. Opened without a gradient, it gives the same values in the same bits.
        """
        outer, self.accumulating = (self._trunk, self.accumulating), True
        self._trunk = trunk = Trunk(np.array(prefix, np.int64)) if prefix and self.cache_shape else None
        try:
            yield
            if trunk is not None:
                trunk.backward()
        finally:
            self._trunk, self.accumulating = outer
            if trunk is not None:
                trunk.release()

    def _tree(
        self, inputs: list[ModelInput], encoded: Encoded, routers: Routers | None, options: dict[str, Any]
    ) -> tuple[list[Tensor], list[Any], Ids]:
        adapt = functools.partial(fuse, dtype=self.dtype, accumulating=self.accumulating)

        def run(tree: PrefixTree, wrap: Callable[[TreeAttention], Attention], recurrence: Recurrence) -> Any:
            # A twin for each tree: activation checkpointing runs its routers again, later.
            model = self.weights.trainable_view(self.body, adapt, _attn_implementation_internal=IMPLEMENTATION)
            replay_on_tree(model, routers, inputs, tree)
            attention = tree_attention(tree, self.body.device, self.dtype, model, inputs, encoded)
            given = attention.inputs() | {"rlkit_attention": wrap(attention), "rlkit_recurrence": recurrence}
            return model(**given, use_cache=False, **options)

        rows = [row.key for row in inputs]
        # Options ask for outputs at every node.
        if (trunk := self._trunk) is None or options or not self._on_all_ranks(trunk.leads_to(rows)):
            output = run(tree := PrefixTree(rows), lambda attention: attention, TreeRecurrence(tree))
            hidden = Trunk.guarded(output[0][0]) if encoded and self.tower.defers_backward else output[0][0]
            return [hidden], [output], tree.index
        shared = trunk.states(run)
        output = run(tree := PrefixTree(rows, [len(shared)] * len(rows)), trunk.before, trunk.recurrence(tree))
        return [shared, trunk.guarded(output[0][0])], [output], tree.index

    def _on_all_ranks(self, holds: bool) -> bool:
        """An objective may read other rows than its pass's. Sharded layers must run equally often on each rank."""
        return all(ranks.gather(holds)) if is_sharded(self) else holds

    def _plain(
        self, calls: Sequence[Sequence[ModelInput]], routers: Routers | None, options: dict[str, Any]
    ) -> tuple[list[Any], Ids]:
        outputs, index, nodes = [], [], 0
        for rows in calls:
            # Padding on the right cannot reach a causal model's real tokens, so it needs no mask.
            ids = pad_sequence([torch.as_tensor(row.ids) for row in rows], batch_first=True).to(self.body.device)
            model = self.weights.trainable_view(self.body)
            replay_padded(model, routers, rows)
            with plain_arguments(model, self.tower.processor, rows[0], ids) as given:
                outputs.append(model(**given, use_cache=False, **options))
            index += [nodes + i * ids.shape[1] + torch.arange(len(row.ids)) for i, row in enumerate(rows)]
            nodes += ids.numel()
        return outputs, pad_sequence(index, batch_first=True).numpy()


def needed_lengths(batch: TensorDict) -> Ids:
    """How much of each row must be read to predict its sampled tokens; at least 1."""
    sampled = batch["tokens", "sampled"].cpu().numpy()
    last = sampled.shape[1] - 1 - sampled[:, ::-1].argmax(1)
    return np.where(sampled.any(1), last, 1)


def _rope_limit(config: Any) -> int | None:
    """Past this length, dynamic and long RoPE rotate a whole call's tokens by its longest row."""
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in [parameters, *(value for value in parameters.values() if isinstance(value, dict))]:
        if rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
        if "dynamic" in rope.get("rope_type", ""):
            return int(config.max_position_embeddings)
    return None
