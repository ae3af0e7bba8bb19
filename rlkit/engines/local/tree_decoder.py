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
from rlkit.engines.local import room
from rlkit.engines.local.decode_step import Copies, Graph, Inputs, Step, decode_step
from rlkit.engines.local.prefill import prefill
from rlkit.engines.local.prefix_cache import Entry, PrefixCache
from rlkit.engines.local.room import Demand, Sizes
from rlkit.engines.local.sampler import Counts, NewTokens, place_of_draws, settings_of
from rlkit.engines.local.slots import Slots, bucket
from rlkit.engines.local.snapshot import Snapshot
from rlkit.engines.local.state_slots import StateSlots
from rlkit.engines.local.tails import Tails
from rlkit.errors import InputError
from rlkit.model_input import ModelInput
from rlkit.models.forward.cache_shape import CacheShape
from rlkit.models.forward.routing import IN_CACHE
from rlkit.models.forward.tree import Ids

_PREFILL_TOKENS = {"cpu": 2048, "cuda": 32768}
_WORTH_COPYING = 0.85
"""Above this share of distinct rows, copying their results costs more than it saves."""
_STEPS_PER_WAIT = 16
"""On a GPU, the host looks at the tokens only this often. What a row draws after its stop is dropped."""
_KEPT_AT_REST = 1 / 8
"""Stores of at most this share of the budget stay through an update, so that their graphs need no new capture."""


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

    @functools.cached_property
    def read(self) -> ModelInput:
        """What comes before the first token that decoding reads. A row that was paused has drawn some of it."""
        whole = (
            self.stream.request.input.extended(ids)
            if (ids := self.stream.generation.ids)
            else self.stream.request.input
        )
        return whole.head(len(self.context) + len(ids))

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
        self.rows: Tails[_Row] = Tails(shape, snapshot.dtype, snapshot.device)
        self._sizes = Sizes(0, 0, 0, 0, 0)
        self._has_small_pages = False
        self._paused: dict[Request, Stream] = {}
        self._graphs: dict[tuple[int, ...], Graph] = {}
        self._cells = 0
        self._version: int | None = None

    def check(self, request: Request) -> None:
        if request.media and request.media[-1].stop == len(request.prompt):
            raise InputError("A prompt cannot end with a picture. Put text after it, as chat templates do.")
        needed = self._alone(len(request.prompt), request.max_tokens)
        if needed > self.capacity:
            raise InputError(
                f"One request of {len(request.prompt)} + {request.max_tokens} tokens does not fit the engine's "
                f"memory_budget. It needs {(needed * 3 // 2 + 2) * self._token_bytes} bytes."
            )

    def advance(self, waiting: dict[Request, None], version: int) -> Iterator[NewTokens]:
        """Take on what fits of ``waiting``, and yield new tokens for each running row."""
        if version != self._version:
            self.cache.clear()
            self._version = version
        if admitted := self._admit(waiting, version):
            self._prefill(admitted)
        if self._has_small_pages:
            self._grow(waiting)
        if self.rows.owners:
            yield from self._decode()

    def retire(self, requests: set[Request]) -> None:
        self._paused = {request: stream for request, stream in self._paused.items() if request not in requests}
        self._remove({row for row in self.rows.owners if row.stream.request in requests})

    def rest(self) -> None:
        self.cache.clear()
        is_small = self._sizes.tokens(self._row_size) <= _KEPT_AT_REST * self.capacity
        if not self.rows.owners and not (self.uses_graphs and is_small):
            self._resize(Sizes(0, 0, 0, 0, 0))

    def _remove(self, leaving: set[_Row]) -> None:
        """Free these rows' memory. The prefix cache gets the tokens of those that will go on."""
        for slot, row in ((slot, row) for slot, row in enumerate(self.rows.owners) if row in leaving):
            request, generation = row.stream.request, row.stream.generation
            assert row.prefix.content is not None
            if recorder := self.snapshot.recorder:
                prefix = self.prefixes.named[IN_CACHE][self.prefixes.owners.index(row.prefix), 0]
                chosen = torch.cat([prefix[: len(row.prefix.tokens)], self.rows.part(row, IN_CACHE)[0]])
                earlier = generation.experts or []  # A row that was paused keeps its first choices.
                generation.experts = [*earlier, recorder.read(chosen[sum(map(len, earlier)) :])]
            paused = request in self._paused
            if (request.continues or paused) and row.prefix.version == self._version:
                tokens = request.input.extended(generation.ids).key[:-1]
                back = max(row.written - row.tail, 0)
                # An aborted row may have been interrupted within a step.
                state = self.states.state(slot, back) if generation.stop_reason or paused else None
                self.cache.add(Entry(tokens, (row.prefix.content, self.rows.content(row)), state))
        self.states.keep(wanted := [row not in leaving for row in self.rows.owners])
        self.rows.keep(wanted)
        self._has_small_pages &= any(wanted)
        used = {row.prefix for row in self.rows.owners}
        width = max((len(prefix.tokens) for prefix in used), default=0)
        self.prefixes.keep([prefix in used for prefix in self.prefixes.owners], width)

    def _admit(self, waiting: dict[Request, None], version: int) -> list[_Row]:
        """First come, first served, while every row has room for another page of tokens."""
        if not waiting or len(self.rows.owners) >= self.max_rows:
            return []
        current = {p.tokens.tobytes(): p for p in self.prefixes.owners if p.version == version}
        demand = self._demand(self.rows.owners, room.PAGE)
        admitted: list[_Row] = []
        for request in waiting:
            context, stream = request.input.key[:-1], self._paused.get(request)
            drawn, split = stream.generation.ids if stream else [], self._split(context, request)
            key, own = context[:split].tobytes(), len(context) - split
            grown = demand.with_row(key not in current, split, own + len(drawn) + room.PAGE, own + request.max_tokens)
            if grown.rows > self.max_rows or not (fitting := self._fitting(grown)):
                break
            demand, sizes, prefix = grown, fitting, current.setdefault(key, _Prefix(context[:split], version))
            history = prefix, context[split:].tobytes(), tuple(drawn), request.prompt[-1] if drawn else None
            admitted.append(_Row(self._paused.pop(request) if stream else Stream(request), context, prefix, history))
        for row in admitted:
            del waiting[row.stream.request]
        if admitted:
            self._hold(sizes, demand)
        return admitted

    def _grow(self, waiting: dict[Request, None]) -> None:
        """Give rows the pages for their next steps. If there are too few, the shortest rows pause, and wait first."""
        steps = _STEPS_PER_WAIT if self.uses_graphs else 1
        if all(self.rows.has_room(row, min(row.tail + steps, row.final_tail)) for row in self.rows.owners):
            return
        staying = sorted(self.rows.owners, key=lambda row: -row.tail)
        while not (sizes := self._fitting(demand := self._demand(staying, steps))):
            stream = staying.pop().stream
            self._paused[stream.request] = stream
        if leaving := set(self.rows.owners) - set(staying):
            self._remove(leaving)
            others = dict(waiting)
            waiting.clear()
            waiting.update(dict.fromkeys(reversed(self._paused)) | others)
        self._hold(sizes, demand)
        for row in staying:
            self.rows.grow(row, min(row.tail + steps, row.final_tail))

    @staticmethod
    def _demand(rows: list[_Row], steps: int) -> Demand:
        """That of ``rows`` for so many more steps."""
        demand = Demand(len({row.prefix for row in rows}))
        for row in rows:
            demand = demand.with_row(False, len(row.prefix.tokens), row.tail + steps, row.final_tail)
        return demand

    def _fitting(self, demand: Demand) -> Sizes | None:
        """One page for each row is fastest. Rows that have small pages keep them, since a change copies all."""
        options = (demand.paged, demand.whole) if self._has_small_pages else (demand.whole, demand.paged)
        return next((sizes for sizes in options if sizes.tokens(self._row_size) <= self.capacity), None)

    def _hold(self, sizes: Sizes, demand: Demand) -> None:
        """Make the stores at least so large, and resize them as seldom as the budget allows."""
        self._has_small_pages = sizes != demand.whole
        roomy = Sizes(*map(max, sizes, self._sizes))
        if roomy.tokens(self._row_size) <= self.capacity and (roomy.page_size == room.PAGE or sizes == demand.whole):
            sizes = roomy
        if self._has_small_pages and sizes != self._sizes:
            most = sizes.pages + (self.capacity - sizes.tokens(self._row_size)) // sizes.page_size
            sizes = sizes._replace(pages=most if self.uses_graphs else min(most, bucket(sizes.pages)))
        self._resize(sizes)

    def _split(self, context: Ids, request: Request) -> int:
        """Where the prefix ends. A later turn keeps that of its first turn, which its siblings still share."""
        entry, known = self.cache.match(context)
        if entry and len(entry.pieces) > 1 and (first := len(entry.pieces[0])) <= known:
            fits = self._alone(first, len(context) - first + request.max_tokens) <= self.capacity
            return first if fits else len(context)
        return len(context)

    def _alone(self, prefix: int, tail: int) -> int:
        """The memory, in tokens, in which one row can run to its end."""
        return Demand().with_row(True, prefix, tail, tail).whole.tokens(self._row_size)

    def _resize(self, sizes: Sizes) -> None:
        if sizes != self._sizes:
            self._graphs.clear()
            self.rows.resize(sizes.pages, sizes.page_size)
            self.prefixes.resize(sizes.prefixes, sizes.prefix_width)
            self.states.resize(sizes.rows)
            self._sizes = sizes

    def _prefill(self, admitted: list[_Row]) -> None:
        alike: dict[bytes, list[_Row]] = {}
        for row in admitted:
            if row.prefix.content is not None and not row.tail and not self.shape.states:
                row.shift = row.prefix.shift
                self.rows.append(row, row.prefix.content[:0])
                self.states.append(None)
            else:
                alike.setdefault(row.read.key.tobytes(), []).append(row)
        todo = list(alike.values())
        while todo:
            chunk: list[list[_Row]] = []
            left = _PREFILL_TOKENS.get(self.snapshot.device.type, 2048)
            while todo and left > 0:
                chunk.append(todo.pop())
                left -= len(key := chunk[-1][0].read.key) - self.cache.match(key)[1]
            inputs = [rows[0].read for rows in chunk]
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

    def _decode(self) -> Iterator[NewTokens]:
        rows, device = self.rows.owners, self.snapshot.device
        streams = [row.stream for row in rows]
        left = min(stream.request.max_tokens - len(stream.generation.ids) for stream in streams)
        steps = min(left, _STEPS_PER_WAIT if self.uses_graphs else 1)
        settings, counts = settings_of(streams, steps)
        if self.uses_graphs:
            longest = max(self.rows.page_size, bucket(max(row.final_tail for row in rows)) * self._has_small_pages)
            widths = self.prefixes.capacity[1], longest
        else:
            widths = max(1, *(len(row.prefix.tokens) for row in rows)), max(row.tail for row in rows) + 1
        inputs = self._inputs(settings, widths[1])
        self.prefixes.clean(widths[0])
        self.rows.pages.clean(min(widths[1], self.rows.page_size))
        self.states.prepare(steps)
        for row in rows:
            row.written = row.tail + steps
        stores, copies = (
            (self.prefixes, self.rows.pages, self.states),
            None if self.uses_graphs else self._copies(inputs),
        )
        step: Step = functools.partial(decode_step, self.snapshot, *stores, widths, counts, copies)
        if self.uses_graphs:
            step = graph = self._graph(step, inputs, counts)
            inputs = Inputs(*(static.copy_(new) for static, new in zip(graph.inputs, inputs, strict=True)))
        else:
            inputs = Inputs(*(x.to(place_of_draws(device) if x is inputs.settings else device) for x in inputs))

        uniforms, results, tops = settings[3:].to(inputs.settings.device), [], []
        for uniform in uniforms:
            inputs.settings[3, : len(rows)] = uniform
            token, log_prob, top = (values[: len(rows)] for values in step(inputs))
            results.append(torch.stack([token.double(), log_prob.double()]))
            tops.append(top.clone())  # A graph writes each step's to the same place.
            inputs.rows[0, : len(rows)] = token
            inputs.rows[1:3, : len(rows)] += 1
            self.states.advance()
        tokens, log_probs = torch.stack(results, 2).cpu()
        return zip(streams, tokens.long().tolist(), log_probs.tolist(), torch.stack(tops, 1).cpu().numpy(), strict=True)

    def _inputs(self, settings: Tensor, longest: int) -> Inputs:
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
        pages = self.rows.layout(table.shape[1], longest, every_page=self.uses_graphs)
        return Inputs(torch.from_numpy(table), torch.from_numpy(grid), torch.from_numpy(lengths), padded, *pages)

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

    def _graph(self, step: Step, inputs: Inputs, counts: Counts) -> Graph:
        key = (*inputs.page_table.shape, inputs.pages.shape[1], *inputs.grid.shape, *counts)
        if not self._graphs:
            self._pool = torch.cuda.graph_pool_handle()
        if key not in self._graphs:
            self._graphs[key] = Graph(step, Inputs(*(x.to(self.snapshot.device) for x in inputs)), self._pool)
        return self._graphs[key]
