"""One token for each running row. Rows attend to their shared prefix together, and to their own tail alone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlkit.engines.local.row_paths import RowPaths
from rlkit.engines.local.sampler import Counts, Drawn, draw
from rlkit.engines.local.slots import SlotAttention, Slots
from rlkit.engines.local.snapshot import Snapshot
from rlkit.engines.local.state_slots import StateSlots
from rlkit.engines.local.tails import TailAttention
from rlkit.models.forward import kernels
from rlkit.models.forward.attention import Attention, Layer, add_sinks, merge
from rlkit.models.forward.cache_shape import Name
from rlkit.models.forward.recurrence import Convolution, Recurrence, Scan
from rlkit.models.forward.routing import IN_CACHE


class Inputs(NamedTuple):
    """Rows are arranged in a grid, with a line for each prefix.

    Attributes:
        rows: ``[5, rows]``: the token to read, its position, its place in the tail, the row's cell in the grid, and
            what the row's pictures add to its position for RoPE.
        grid: ``[prefixes, cells]``: the row in each cell; any row where the cell is empty.
        prefix_lengths: ``[prefixes]``.
        settings: ``[4, rows]``, as ``draw`` takes them.
        page_table: The first part of ``Tails.layout``.
        pages: The second.
    """

    rows: Tensor
    grid: Tensor
    prefix_lengths: Tensor
    settings: Tensor
    page_table: Tensor
    pages: Tensor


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
    prefixes: Slots[Any],
    tails: Slots[Any],
    states: StateSlots,
    widths: tuple[int, int],
    counts: Counts,
    copies: Copies | None,
    inputs: Inputs,
) -> Drawn:
    """The next tokens and their log-probs. Writes the tails and the states; running it twice changes nothing."""
    token, position, place, cell, shift = inputs.rows
    count, (lines, cells) = len(token), inputs.grid.shape
    shared = SlotAttention(prefixes, widths[0], inputs.prefix_lengths, inputs.grid[:, 0] * 0, position[inputs.grid])
    own = TailAttention(tails, widths[1], inputs.page_table, inputs.pages, position, place)
    no_prefix = (position == place)[:, None, None]

    @functools.cache
    def indices(heads: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each layer only gathers and scatters by these, with a kv head's queries as the unit."""
        head, (slot, column) = torch.arange(heads, device=token.device), own.written
        written = (slot[:, None] * heads + head) * tails.capacity[1] + column[:, None]
        to_grid = inputs.grid[:, None] * heads + head[:, None]
        from_grid = (cell[:, None] // cells * heads + head) * cells + cell[:, None] % cells
        return written.flatten(), to_grid.flatten(), from_grid.flatten()

    def attention(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        heads, size = k.shape[1], k.shape[3]
        written, to_grid, from_grid = indices(heads)
        for name, x in zip(layer.names, (k, v), strict=True):
            if name in tails.shape.written:
                tails.named[name].view(-1, x.shape[3]).index_copy_(0, written, x.transpose(1, 2).flatten(0, 2))
        q, layer = q.transpose(1, 2).reshape(count, heads, -1, size), layer.within(sum(widths))
        out, lse = own(q, layer)
        other, other_lse = shared(q.flatten(0, 1).index_select(0, to_grid).view(lines, heads, -1, size), layer)
        other = other.reshape(-1, *out.shape[2:]).index_select(0, from_grid).view(out.shape)
        other_lse = other_lse.reshape(-1, q.shape[2]).index_select(0, from_grid).view(lse.shape)
        merge(out, lse, other, other_lse.masked_fill_(no_prefix, -torch.inf))
        if layer.sinks is not None:
            add_sinks(out, torch.logaddexp(lse, other_lse), layer.sinks.view(heads, -1))
        return out.reshape(1, count, -1, out.shape[3])

    paths = RowPaths(prefixes, tails, sum(widths) - 1, inputs.rows, cells, inputs.page_table, copies)

    def run(token: Tensor, position: Tensor, attention: Attention, recurrence: Recurrence) -> Tensor:
        body = snapshot.body
        hidden = body(
            input_ids=token[None],
            position_ids=position[None],
            rlkit_attention=attention,
            rlkit_recurrence=recurrence,
            rlkit_paths=paths,
            use_cache=False,
        )[0]
        if snapshot.recorder:
            chosen = snapshot.recorder.take() if copies is None else snapshot.recorder.take()[copies.kinds]
            tails.named[IN_CACHE].view(-1, chosen.shape[1]).index_copy_(0, indices(1)[0], chosen)
        return snapshot.logits(hidden[0])

    if copies is None:
        return draw(run(token, position + shift, attention, states), inputs.settings, counts)
    originals, kinds = copies

    def for_all_rows(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        q, k, v = (x.transpose(1, 2).index_select(1, kinds).transpose(1, 2) for x in (q, k, v))
        return attention(q, k, v, layer).index_select(1, originals)

    def for_all_states(name: Name, work: Convolution | Scan) -> Tensor:
        return states(name, work.take(kinds)).index_select(0, originals)

    logits = run(token[originals], (position + shift)[originals], for_all_rows, for_all_states)
    return draw(logits.index_select(0, kinds), inputs.settings, counts)


Step = Callable[[Inputs], Drawn]


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs: a pool's memory is used again only by the stream that freed it."""
    return torch.cuda.Stream(device)


class Graph:
    """A step recorded as a CUDA graph: one launch in the place of a thousand. Write to ``inputs``, then call."""

    def __init__(self, step: Step, inputs: Inputs, pool: tuple[int, int]) -> None:
        self.inputs = inputs
        self._graph = torch.cuda.CUDAGraph()
        stream = _capture_stream(inputs.rows.device)
        stream.wait_stream(torch.cuda.current_stream())
        with kernels.COMPILING_OR_CAPTURING, torch.cuda.stream(stream):
            step(inputs)  # Libraries set up their workspaces in a first run.
            # Not torch.cuda.graph, which collects garbage and empties the learner's memory cache.
            self._graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
            try:
                self._outputs = step(inputs)
            finally:  # Or the stream would refuse all later work, saving the run included.
                self._graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)

    def __call__(self, _: Inputs) -> Drawn:
        self._graph.replay()
        return self._outputs
