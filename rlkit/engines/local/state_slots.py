"""The running rows' recurrent states, in a form that a decoding step only adds to.

A scan's state is large, and the usual step rewrites all of it. Here a row has a *base* state, which the rows of a
prompt share at first, and a *window* with the writes of its tokens since. With ``c`` the sum of the log decays,

    x S = exp(c) x base + sum over the window of exp(c - c_j) (x . k_j) u_j

When the windows are full, they are folded into a base for each row.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from rlkit.engines.local.slots import moves
from rlkit.models.forward.cache_shape import ConvolutionShape, Name, ScanShape
from rlkit.models.forward.recurrence import Convolution, Scan, State
from rlkit.models.forward.recurrent_operations import decay, inverse_length

_WINDOW = {"cpu": 80, "cuda": 16}
"""At about 80 tokens, a window takes as long to read as a row's own base and a short window. A GPU reads all of it."""
_SHORT_WINDOW = 32
"""Where it is best to fold once each row has its own base."""


class StateSlots:
    """A slot for each of the decoder's rows, in their order. All rows write to the same column of their windows.

    Args:
        shapes: Of each convolution and scan.
        device: The model's.
        steps: The most steps between two calls of ``prepare``. If more than 1, the steps are a CUDA graph's.

    Attributes:
        row_bytes: The memory of a slot.
        state_bytes: That of a ``State``.
    """

    def __init__(self, shapes: Mapping[Name, ConvolutionShape | ScanShape], device: torch.device, steps: int) -> None:
        self.shapes, self.device, self._is_static = shapes, device, steps > 1
        self._window = window = max(steps, _WINDOW.get(device.type, 16))
        self._sizes: dict[tuple[Name, str], tuple[int, ...]] = {}
        for name, shape in shapes.items():
            if isinstance(shape, ConvolutionShape):  # A ring, long enough to go back over all but one of the steps.
                self._sizes[name, "inputs"] = shape.width - 1 + steps, shape.channels
            else:
                groups, each = shape.groups, shape.heads // shape.groups
                self._sizes[name, "base"] = groups, each, shape.key_size, shape.value_size
                self._sizes[name, "k"] = groups, 1, window, shape.key_size
                self._sizes[name, "u"] = groups, each, window, shape.value_size
                self._sizes[name, "c"] = groups, each, window + 1, shape.decays
        self.row_bytes = 4 * sum(map(math.prod, self._sizes.values()))
        self.state_bytes = 4 * sum(math.prod(shape.state) for shape in shapes.values())
        self._data = {key: torch.empty(0, *size, device=device) for key, size in self._sizes.items()}
        self._lines: list[int] = []
        """The base of each row. While rows share bases, it is not the row's own slot."""
        self._shared = 0
        """How many bases the rows share; 0 once each has its own."""
        self._joining: dict[int, tuple[int, State | None]] | None = None
        """Until the first step, the base of each state, by its identity."""
        self._grid: tuple[Tensor, Tensor] | None = None
        self._time = self._column = 0
        self._clock = torch.zeros(2, 1, dtype=torch.int64, device=device)

    def resize(self, count: int) -> None:
        used = len(self._lines)
        if used:
            self._unshare()
        for key, old in self._data.items():
            if count != len(old):
                # A graph reads free slots and columns too. Otherwise, unused pages stay untouched.
                new = (old.new_zeros if self._is_static else old.new_empty)(count, *old.shape[1:])
                new[:used], self._data[key] = old[:used], new

    def append(self, state: State | None) -> None:
        """Add a row that has this state, or has read nothing."""
        if not self.shapes:
            return
        if not self._lines:
            self._joining, self._shared, self._time, self._column = None if self._is_static else {}, 0, 0, 0
        elif self._joining is None:
            self._unshare()
        slot = line = len(self._lines)
        is_new = id(state) not in (self._joining or ())
        if self._joining is not None:
            line, _ = self._joining.setdefault(id(state), (self._shared, state))
            self._shared = len(self._joining)
        self._lines.append(line)
        self._grid = None
        for (name, part), data in self._data.items():
            if part == "inputs" and state:
                data[slot, self._ring(name, self._time)] = state[name]
            elif part == "inputs":
                data[slot] = 0
            elif part != "base":
                data[slot, :, :, : self._column + 1] = 0
            elif is_new:
                data[line] = state[name].view(data.shape[1:]) if state else 0

    def keep(self, wanted: list[bool]) -> None:
        """As ``Slots.keep``."""
        if not self.shapes:
            return
        for hole, last in moves(wanted):
            for (_, part), data in self._data.items():
                if part != "base" or not self._shared:
                    data[hole] = data[last]
            if self._shared:
                self._lines[hole] = self._lines[last]
        del self._lines[sum(wanted) :]
        self._grid = None

    def state(self, slot: int, back: int) -> State:
        """A row's state before its last ``back`` tokens. They are fewer than the steps of the last ``prepare``."""
        state = {}
        for name, shape in self.shapes.items():
            if isinstance(shape, ConvolutionShape):
                state[name] = self._data[name, "inputs"][slot, self._ring(name, self._time - back)]
            else:
                base = self._data[name, "base"][self._lines[slot]][None].clone()
                state[name] = self._fold(name, base, slice(slot, slot + 1), self._column - back).view(shape.state)
        return state

    def prepare(self, steps: int) -> None:
        """Make room for so many steps. Call ``advance`` after each."""
        if not self.shapes:
            return
        self._joining = None
        if self._column + steps > (self._window if self._shared else min(self._window, _SHORT_WINDOW)):
            self._unshare()
            rows = slice(len(self._lines))
            for (name, part), data in self._data.items():
                if part == "base":
                    self._fold(name, data[rows], rows, self._column)
            self._column = 0
        elif self._shared and self._grid is None:
            self._arrange(self._shared)
        self._clock.copy_(torch.tensor([[self._time], [self._column]]))

    def advance(self) -> None:
        if self.shapes:
            self._time, self._column = self._time + 1, self._column + 1
            self._clock += 1

    def __call__(self, name: Name, work: Convolution | Scan) -> Tensor:
        """A ``Recurrence`` for one token of each row. Running it twice changes nothing. It never waits for a GPU."""
        return self._convolve(name, work) if isinstance(work, Convolution) else self._scan(name, work)

    def _convolve(self, name: Name, work: Convolution) -> Tensor:
        ring = self._data[name, "inputs"][: len(work.x)]
        places = (self._clock[0] + torch.arange(1 - work.shape.width, 1, device=self.device)) % ring.shape[1]
        ring.index_copy_(1, places[-1:], work.x[:, None].float())
        out = ring.index_select(1, places).mul_(work.weight.T.contiguous()).sum(1)
        out = out if work.bias is None else out.add_(work.bias)
        return (F.silu(out, inplace=True) if work.silu else out).to(work.x.dtype)

    def _scan(self, name: Name, work: Scan) -> Tensor:
        column, width = self._clock[1], self._window if self._is_static else self._column
        keys, writes, logs = (self._data[name, part][: len(work.v)] for part in "kuc")
        v, g, beta = (x.view(*writes.shape[:3], 1, -1) for x in (work.v, work.g, work.beta))
        both = torch.stack([work.q, work.k], 2).float()[:, :, None]
        if work.delta:
            both *= inverse_length(both)
        q, k = both.chunk(2, 3)
        x, now = both if work.delta else q, logs.index_select(3, column) + g
        weights = decay(now - logs[:, :, :, 1 : width + 1])
        if self._is_static:
            weights *= torch.arange(width, device=self.device)[:, None] < column
        if work.shape.decays == 1:
            scores = x @ keys[:, :, :, :width].mT * weights.mT
        else:
            scores = x @ (keys[:, :, :, :width] * weights).mT
        read = self._read_base(name, x * decay(now)).add_(_mix_rows(scores, writes))
        u = (v - read[:, :, :, 1:] if work.delta else v.float()) * beta
        keys.index_copy_(3, column, k)
        writes.index_copy_(3, column, u)
        logs.index_copy_(3, column + 1, now)
        out = torch.addcmul(read[:, :, :, :1], u, torch.linalg.vecdot(q, k)[..., None])
        return (out.mul_(k.shape[4] ** -0.5) if work.delta else out).view(work.v.shape).to(work.v.dtype)

    def _read_base(self, name: Name, x: Tensor) -> Tensor:
        """``x`` is ``[rows, groups, heads of a group, readers, K]``. The rows of a base read it in one product."""
        bases = self._data[name, "base"]
        if self._grid is None:
            return _mix_rows(x, bases[: len(x)])
        grid, cells = self._grid
        read = x[grid].movedim(1, 3).flatten(3, 4) @ bases[: len(grid)]
        return read.unflatten(3, (grid.shape[1], -1))[cells[0], :, :, cells[1]]

    def _arrange(self, lines: int) -> None:
        """Find the row in each cell of each base, and each row's base and cell. Stop sharing where it gains nothing."""
        members: list[list[int]] = [[] for _ in range(lines)]
        cells = []
        for slot, line in enumerate(self._lines):
            cells.append((line, len(members[line])))
            members[line].append(slot)
        most = max(map(len, members))
        if lines >= len(cells) or lines * most > 4 * len(cells):
            self._unshare()
        else:
            grid = [own + [0] * (most - len(own)) for own in members]
            self._grid = torch.tensor(grid, device=self.device), torch.tensor(cells, device=self.device).T

    def _unshare(self) -> None:
        if self._shared:
            for (_, part), data in self._data.items():
                if part == "base":
                    data[: len(self._lines)] = data[self._lines]
            self._lines, self._shared, self._joining, self._grid = list(range(len(self._lines))), 0, None, None

    def _fold(self, name: Name, bases: Tensor, rows: slice, columns: int) -> Tensor:
        """Add the first ``columns`` of the rows' windows to ``bases``, in place."""
        keys, writes, logs = (self._data[name, part][rows] for part in "kuc")
        now = logs[:, :, :, columns, None]
        keys = keys[:, :, :, :columns] * decay(now - logs[:, :, :, 1 : columns + 1])
        bases.mul_(decay(now).mT).flatten(0, 2).baddbmm_(keys.flatten(0, 2).mT, writes[:, :, :, :columns].flatten(0, 2))
        return bases

    def _ring(self, name: Name, time: int) -> list[int]:
        """Where a convolution's inputs before ``time`` are."""
        return [moment % self._sizes[name, "inputs"][0] for moment in range(time - self.shapes[name].state[0], time)]


def _mix_rows(weights: Tensor, matrices: Tensor) -> Tensor:
    """``weights @`` the first rows of ``matrices``. For so few sums, a CPU's ``embedding_bag`` is twice as fast."""
    *_, readers, width = weights.shape
    if not (weights.is_cpu and width):
        return weights @ matrices[..., :width, :]
    bags = _bags(weights.shape[:3].numel(), matrices.shape[3], readers, width)
    sums = F.embedding_bag(bags, matrices.flatten(0, 3), mode="sum", per_sample_weights=weights.flatten(0, 3))
    return sums.view(*weights.shape[:4], -1)


@functools.lru_cache(maxsize=2)
def _bags(matrices: int, rows: int, readers: int, width: int) -> Tensor:
    return torch.arange(matrices).repeat_interleave(readers)[:, None] * rows + torch.arange(width)
