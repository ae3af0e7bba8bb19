"""Continuous batching: which rows run, and where their keys and values are."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlkit.engines.engine import Request, Stream
from rlkit.engines.local.decode_step import Copies, Graph, Inputs, Step, decode_step
from rlkit.engines.local.prefill import prefill
from rlkit.engines.local.prefix_cache import Entry, PrefixCache
from rlkit.engines.local.sampler import settings_of
from rlkit.engines.local.slots import Slots, bucket
from rlkit.engines.local.snapshot import Snapshot
from rlkit.engines.local.state_slots import StateSlots
from rlkit.errors import InputError
from rlkit.models.forward.cache_shape import CacheShape
from rlkit.models.forward.routing import IN_CACHE
from rlkit.models.forward.tree import Ids

_PREFILL_TOKENS = {"cpu": 2048, "cuda": 32768}
_WORTH_COPYING = 0.85
"""Above this share of distinct rows, copying their results costs more than it saves."""
_STEPS_PER_WAIT = 16
"""On a GPU, the host looks at the tokens only this often. What a row draws after its stop is dropped."""


@dataclass(eq=False)
class _Prefix:
    """The start of a prompt, which the rows of a group share. Its pictures add ``shift`` to later RoPE positions."""

    tokens: Ids
    version: int
    content: Tensor | None = None
    shift: int = 0


@dataclass(eq=False)
class _Row:
    """``context`` is the prompt's key but for its last token, which is the first that decoding reads.

    Running rows with the same ``history`` have read the same tokens, with the same weights. ``written`` is the
    length of the tail that decoding has reached, which on a GPU may be past the row's stop.
    """

    stream: Stream
    context: Ids
    prefix: _Prefix
    history: Hashable
    written: int = 0
    shift: int = 0

    @property
    def tail(self) -> int:
        return len(self.context) - len(self.prefix.tokens) + len(self.stream.generation.ids)

    @property
    def final_tail(self) -> int:
        return len(self.context) - len(self.prefix.tokens) + self.stream.request.max_tokens


class TreeDecoder:
    """Decodes models on the fast path. A third of ``memory_budget`` is for the prefix cache."""

    def __init__(self, snapshot: Snapshot, shape: CacheShape, memory_budget: int, max_rows: int, graphs: bool) -> None:
        self.snapshot, self.shape, self.max_rows, self.uses_graphs = snapshot, shape, max_rows, graphs
        self._token_bytes = max(1, shape.numbers * snapshot.dtype.itemsize)
        self.states = StateSlots(shape.states, snapshot.device, _STEPS_PER_WAIT if graphs else 1)
        # Memory is counted in tokens.
        self._row_size = math.ceil(self.states.row_bytes / self._token_bytes)
        state_size = math.ceil(self.states.state_bytes / self._token_bytes)
        self.cache = PrefixCache(memory_budget // self._token_bytes // 3, state_size)
        self.capacity = memory_budget // self._token_bytes - self.cache.capacity
        self.prefixes: Slots[_Prefix] = Slots(shape, snapshot.dtype, snapshot.device)
        self.rows: Slots[_Row] = Slots(shape, snapshot.dtype, snapshot.device)
        self._graphs: dict[tuple[int, ...], Graph] = {}
        self._cells = 0
        self._version: int | None = None

    def check(self, request: Request) -> None:
        if request.media and request.media[-1].stop == len(request.prompt):
            raise InputError("A prompt cannot end with a picture. Put text after it, as chat templates do.")
        needed = self._area(1, bucket(len(request.prompt)), 1, bucket(request.max_tokens))
        if needed > self.capacity:
            raise InputError(
                f"One request of {len(request.prompt)} + {request.max_tokens} tokens does not fit the engine's "
                f"memory_budget. It needs {(needed * 3 // 2 + 2) * self._token_bytes} bytes."
            )

    def advance(self, waiting: dict[Request, None], version: int) -> Iterator[tuple[Stream, list[int], list[float]]]:
        """Take on what fits of ``waiting``, and yield new tokens for each running row."""
        if version != self._version:
            self.cache.clear()
            self._version = version
        if admitted := self._admit(waiting, version):
            self._prefill(admitted)
        if self.rows.owners:
            yield from self._decode()

    def retire(self, requests: set[Request]) -> None:
        rows = self.rows.owners
        for slot, row in enumerate(rows):
            request, ids = row.stream.request, row.stream.generation.ids
            if request in requests and (recorder := self.snapshot.recorder):
                prefix = self.prefixes.named[IN_CACHE][self.prefixes.owners.index(row.prefix), 0]
                pieces = prefix[: len(row.prefix.tokens)], self.rows.named[IN_CACHE][slot, 0, : row.tail]
                row.stream.generation.experts = [recorder.read(torch.cat(pieces))]
            if request in requests and request.continues and row.prefix.version == self._version:
                assert row.prefix.content is not None
                tail = self.rows.content(slot, row.tail)
                tokens = request.input.extended(ids).key[:-1]
                # An aborted row may have been interrupted within a step.
                state = self.states.state(slot, row.written - row.tail) if row.stream.generation.stop_reason else None
                self.cache.add(Entry(tokens, (row.prefix.content, tail), state))
        self.states.keep(wanted := [row.stream.request not in requests for row in rows])
        self.rows.keep(wanted, max((row.tail for row in rows), default=0))
        used = {row.prefix for row in self.rows.owners}
        width = max((len(prefix.tokens) for prefix in used), default=0)
        self.prefixes.keep([prefix in used for prefix in self.prefixes.owners], width)

    def rest(self) -> None:
        self.cache.clear()
        if not self.uses_graphs and not self.rows.owners:
            self._resize((0, 0, 0, 0))

    def _admit(self, waiting: dict[Request, None], version: int) -> list[_Row]:
        """First come, first served. A row is admitted with room for all its tokens, so none is ever evicted."""
        if not waiting or len(self.rows.owners) >= self.max_rows:
            return []
        current = {p.tokens.tobytes(): p for p in self.prefixes.owners if p.version == version}
        need = (
            len(self.prefixes.owners),
            max((len(prefix.tokens) for prefix in self.prefixes.owners), default=0),
            len(self.rows.owners),
            max((row.final_tail for row in self.rows.owners), default=0),
        )
        admitted: list[_Row] = []
        for request in waiting:
            context = request.input.key[:-1]
            split = self._split(context, request)
            key, tail = context[:split].tobytes(), len(context) - split + request.max_tokens
            grown = (need[0] + (key not in current), max(need[1], split), need[2] + 1, max(need[3], tail))
            if self._area(*map(bucket, grown)) > self.capacity or grown[2] > self.max_rows:
                break
            need = grown
            prefix = current.setdefault(key, _Prefix(context[:split], version))
            admitted.append(_Row(Stream(request), context, prefix, (prefix, context[split:].tobytes())))
        for row in admitted:
            del waiting[row.stream.request]
        if admitted:
            sizes = tuple(map(bucket, need))
            roomy = tuple(map(max, sizes, (*self.prefixes.capacity, *self.rows.capacity)))
            self._resize(roomy if self._area(*roomy) <= self.capacity else sizes)
        return admitted

    def _split(self, context: Ids, request: Request) -> int:
        """Where the prefix ends. A later turn keeps that of its first turn, which its siblings still share."""
        entry, known = self.cache.match(context)
        if entry and len(entry.pieces) > 1 and (first := len(entry.pieces[0])) <= known:
            fits = self._area(1, bucket(first), 1, bucket(len(context) - first + request.max_tokens)) <= self.capacity
            return first if fits else len(context)
        return len(context)

    def _area(self, prefixes: int, prefix_width: int, rows: int, tail_width: int) -> int:
        return prefixes * prefix_width + rows * (tail_width + self._row_size)

    def _resize(self, sizes: tuple[int, ...]) -> None:
        if sizes != (*self.prefixes.capacity, *self.rows.capacity):
            self._graphs.clear()
            self.prefixes.resize(*sizes[:2])
            self.rows.resize(*sizes[2:])
            self.states.resize(sizes[2])

    def _prefill(self, admitted: list[_Row]) -> None:
        alike: dict[bytes, list[_Row]] = {}
        for row in admitted:
            if row.prefix.content is not None and not row.tail and not self.shape.states:
                row.shift = row.prefix.shift
                self.rows.append(row, row.prefix.content[:0])
                self.states.append(None)
            else:
                alike.setdefault(row.context.tobytes(), []).append(row)
        todo = list(alike.values())
        while todo:
            chunk: list[list[_Row]] = []
            room = _PREFILL_TOKENS.get(self.snapshot.device.type, 2048)
            while todo and room > 0:
                chunk.append(todo.pop())
                room -= len(chunk[-1][0].context) - self.cache.match(chunk[-1][0].context)[1]
            inputs = [rows[0].stream.request.input.head(len(rows[0].context)) for rows in chunk]
            encoded = self.snapshot.tower.encode(medium for prompt in inputs for medium in prompt.media)
            forks = self.cache.forks(inputs)
            results = prefill(self.snapshot, self.shape, self.cache, forks + inputs, encoded)
            for fork, (content, state) in zip(forks, results, strict=False):
                self.cache.add(Entry(fork.key, (content,), state))
            for rows, (content, state) in zip(chunk, results, strict=True):
                for row in rows:
                    split, media = len(row.prefix.tokens), row.stream.request.media
                    row.shift = sum(encoded[medium.digest].shift for medium in media)
                    row.prefix.shift = sum(encoded[medium.digest].shift for medium in media if medium.start < split)
                    if row.prefix.content is None:
                        row.prefix.content = content[:split].clone() if split < len(content) else content
                        self.prefixes.append(row.prefix, row.prefix.content)
                        self.cache.add(Entry(row.prefix.tokens, (row.prefix.content,), None if row.tail else state))
                    self.rows.append(row, content[split:])
                    self.states.append(state)

    def _decode(self) -> Iterator[tuple[Stream, list[int], list[float]]]:
        rows, device = self.rows.owners, self.snapshot.device
        streams = [row.stream for row in rows]
        left = min(stream.request.max_tokens - len(stream.generation.ids) for stream in streams)
        steps = min(left, _STEPS_PER_WAIT if self.uses_graphs else 1)
        settings, cut = settings_of(streams, steps)
        inputs = self._inputs(settings)
        if self.uses_graphs:
            widths = self.prefixes.capacity[1], self.rows.capacity[1]
        else:
            widths = max(1, int(inputs.prefix_lengths.max())), max(row.tail for row in rows) + 1
        self.prefixes.clean(widths[0])
        self.rows.clean(widths[1])
        self.states.prepare(steps)
        for row in rows:
            row.written = row.tail + steps
        stores, copies = (self.prefixes, self.rows, self.states), None if self.uses_graphs else self._copies(inputs)
        step: Step = functools.partial(decode_step, self.snapshot, *stores, widths, cut, copies)
        if self.uses_graphs:
            step = graph = self._graph(step, inputs, cut)
            inputs = Inputs(*(static.copy_(new) for static, new in zip(graph.inputs, inputs, strict=True)))
        else:
            inputs = Inputs(*(tensor.to(device) for tensor in inputs))

        uniforms, results = settings[3:].to(device), []
        for uniform in uniforms:
            inputs.settings[3, : len(rows)] = uniform
            token, log_prob = (values[: len(rows)] for values in step(inputs))
            results.append(torch.stack([token.double(), log_prob.double()]))
            inputs.rows[0, : len(rows)] = token
            inputs.rows[1:3, : len(rows)] += 1
            self.states.advance()
        tokens, log_probs = torch.stack(results, 2).cpu()
        return zip(streams, tokens.long().tolist(), log_probs.tolist(), strict=True)

    def _inputs(self, settings: Tensor) -> Inputs:
        """For a graph, sizes are rounded up. The extra rows write to free slots, and nothing reads them."""
        size = bucket if self.uses_graphs else int
        lines: dict[_Prefix, list[int]] = {prefix: [] for prefix in self.prefixes.owners}
        table = np.zeros((5, size(len(self.rows.owners))), np.int64)
        for slot, row in enumerate(self.rows.owners):
            lines[row.prefix].append(slot)
            ids, tail = row.stream.generation.ids or row.stream.request.prompt, row.tail
            table[:, slot] = ids[-1], len(row.prefix.tokens) + tail, tail, 0, row.shift
        cells = max(map(len, lines.values()))
        # A graph per count of rows is enough: the other two sizes follow from it.
        self._cells = cells = max(cells, self._cells if self._graphs else 0)
        count = min(self.prefixes.capacity[0], table.shape[1]) if self.uses_graphs else len(lines)
        grid = np.zeros((count, min(size(cells), table.shape[1])), np.int64)
        lengths = np.zeros(count, np.int64)
        for line, (prefix, slots) in enumerate(lines.items()):
            grid[line, : len(slots)], lengths[line] = slots, len(prefix.tokens)
            table[3, slots] = line * grid.shape[1] + np.arange(len(slots))
        padded = torch.nn.functional.pad(settings[:4], (0, table.shape[1] - settings.shape[1]), value=1.0)
        return Inputs(torch.from_numpy(table), torch.from_numpy(grid), torch.from_numpy(lengths), padded)

    def _copies(self, inputs: Inputs) -> Copies | None:
        """Add the token that each row is about to read to its history. ``None`` if too few rows are alike to gain."""
        kinds: dict[Hashable, int] = {}
        for row, token in zip(self.rows.owners, inputs.rows[0].tolist(), strict=True):
            row.history = kinds.setdefault((row.history, token), len(kinds))
        if len(kinds) > _WORTH_COPYING * len(self.rows.owners):
            return None
        _, originals, kind = np.unique(
            [row.history for row in self.rows.owners], return_index=True, return_inverse=True
        )
        return Copies(*(torch.from_numpy(x).to(self.snapshot.device) for x in (originals, kind)))

    def _graph(self, step: Step, inputs: Inputs, cut: int) -> Graph:
        key = (inputs.rows.shape[1], *inputs.grid.shape, cut)
        if not self._graphs:
            self._pool = torch.cuda.graph_pool_handle()
        if key not in self._graphs:
            self._graphs[key] = Graph(step, Inputs(*(x.to(self.snapshot.device) for x in inputs)), self._pool)
        return self._graphs[key]
