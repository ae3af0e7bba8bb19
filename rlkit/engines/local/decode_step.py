"""One token for each running row. Rows attend to their shared prefix together, and to their own tail alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rlkit.engines.local.sampler import draw
from rlkit.engines.local.slots import SlotAttention
from rlkit.engines.local.snapshot import Snapshot
from rlkit.models.forward.attention import Attention, Layer, merge


class Inputs(NamedTuple):
    """Rows are arranged in a grid, with a line for each prefix.

    Attributes:
        rows: ``[4, rows]``: the token to read, its position, its place in the tail, and the row's cell in the grid.
        grid: ``[prefixes, cells]``: the row in each cell; any row where the cell is empty.
        prefix_lengths: ``[prefixes]``.
        settings: ``[4, rows]``, as ``draw`` takes them.
    """

    rows: Tensor
    grid: Tensor
    prefix_lengths: Tensor
    settings: Tensor


class Copies(NamedTuple):
    """Rows with the same tokens so far go through the model's layers as one.

    Attributes:
        originals: ``[distinct]``, a row of each kind.
        kinds: ``[rows]``, indices into ``originals``.
    """

    originals: Tensor
    kinds: Tensor


def decode_step(
    snapshot: Snapshot,
    prefixes: Tensor,
    tails: Tensor,
    widths: tuple[int, int],
    cut: int,
    copies: Copies | None,
    inputs: Inputs,
) -> tuple[Tensor, Tensor]:
    """The next tokens and their log-probs. Writes the tails; running it twice changes nothing."""
    token, position, place, cell = inputs.rows
    count, (lines, cells) = len(token), inputs.grid.shape
    shared = SlotAttention(prefixes, widths[0], inputs.prefix_lengths, position[inputs.grid])
    own = SlotAttention(tails, widths[1], place + 1, place[:, None])

    # Each layer only gathers and scatters by these, with a kv head's queries as the unit.
    heads, width, size = tails.shape[3:]
    head = torch.arange(heads, device=token.device)
    written = ((torch.arange(count, device=token.device)[:, None] * heads + head) * width + place[:, None]).flatten()
    to_grid = (inputs.grid[:, None] * heads + head[:, None]).flatten()
    from_grid = ((cell[:, None] // cells * heads + head) * cells + cell[:, None] % cells).flatten()
    flat_tails = tails.view(len(tails), 2, -1, size)
    no_prefix = (position == place)[:, None, None]

    def attention(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        keys, values = flat_tails[layer.number]
        keys.index_copy_(0, written, k.transpose(1, 2).reshape(-1, size))
        values.index_copy_(0, written, v.transpose(1, 2).reshape(-1, size))
        q = q.transpose(1, 2).reshape(count, heads, -1, size)
        if layer.window is not None and layer.window >= sum(widths):
            layer = layer._replace(window=None)
        out, lse = own(q, layer)
        other, other_lse = shared(q.flatten(0, 1).index_select(0, to_grid).view(lines, heads, -1, size), layer)
        other = other.reshape(-1, *q.shape[2:]).index_select(0, from_grid).view(q.shape)
        other_lse = other_lse.reshape(-1, q.shape[2]).index_select(0, from_grid).view(lse.shape)
        return merge(out, lse, other, other_lse.masked_fill_(no_prefix, -torch.inf)).reshape(1, count, -1, size)

    def run(token: Tensor, position: Tensor, attention: Attention) -> Tensor:
        body = snapshot.model.base_model
        hidden = body(input_ids=token[None], position_ids=position[None], rlkit_attention=attention, use_cache=False)[0]
        return snapshot.logits(hidden[0])

    if copies is None:
        return draw(run(token, position, attention), inputs.settings, cut)
    originals, kinds = copies

    def for_all_rows(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        q, k, v = (x.transpose(1, 2).index_select(1, kinds).transpose(1, 2) for x in (q, k, v))
        return attention(q, k, v, layer).index_select(1, originals)

    return draw(run(token[originals], position[originals], for_all_rows).index_select(0, kinds), inputs.settings, cut)


Step = Callable[[Inputs], tuple[Tensor, Tensor]]


class Graph:
    """A step recorded as a CUDA graph: one launch in the place of a thousand. Write to ``inputs``, then call."""

    def __init__(self, step: Step, inputs: Inputs, pool: tuple[int, int]) -> None:
        self.inputs = inputs
        self._graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream(inputs.rows.device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step(inputs)  # Libraries set up their workspaces in a first run.
            # Not torch.cuda.graph, which collects garbage and empties the learner's memory cache.
            self._graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
            self._outputs = step(inputs)
            self._graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)

    def __call__(self, _: Inputs) -> tuple[Tensor, Tensor]:
        self._graph.replay()
        return self._outputs
