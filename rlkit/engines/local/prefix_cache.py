"""Keys and values of token sequences that a later request may start with."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from rlkit.model_input import ModelInput
from rlkit.models.forward.recurrence import State
from rlkit.models.forward.tree import Ids, common_prefix

_FORK_STEP = 64
"""Forks lie at multiples of this many tokens, so that prompts which part at about one place have the same."""


@dataclass(frozen=True, eq=False)
class Entry:
    """``pieces``, each the content of a ``CacheShape``, cover ``tokens`` in order. Entries share pieces.

    ``state`` is that of the recurrent layers after the last token.
    """

    tokens: Ids
    pieces: tuple[Tensor, ...]
    state: State | None = None


class PrefixCache:
    """Holds at most ``capacity`` tokens, and forgets the entries that were used longest ago.

    If the model has recurrent layers, an entry's state counts as ``state_size`` tokens.
    """

    def __init__(self, capacity: int, state_size: int = 0) -> None:
        self.capacity, self.state_size = capacity, state_size
        self.clear()

    def clear(self) -> None:
        self.size = 0
        self._entries: dict[bytes, Entry] = {}
        self._sorted: list[bytes] = []
        self._uses: Counter[int] = Counter()

    def match(self, tokens: Ids) -> tuple[Entry | None, int]:
        """The entry that saves most of ``tokens``, and how much. A state cannot be cut, so its entry must fit whole."""
        entry, length = self.nearest(tokens)
        while self.state_size and entry and length < len(entry.tokens):
            # An entry that fits sorts before this one, and before the tokens.
            place = bisect.bisect(self._sorted, tokens[:length].tobytes())
            entry = self._entries[self._sorted[place - 1]] if place else None
            length = common_prefix(entry.tokens, tokens[:length]) if entry else 0
        if entry is None or not length:
            return None, 0
        self._entries[entry.tokens.tobytes()] = self._entries.pop(entry.tokens.tobytes())
        return entry, length

    def nearest(self, tokens: Ids) -> tuple[Entry | None, int]:
        """The entry that shares most with ``tokens``, and how much. In sorted order it is a neighbour."""
        place = bisect.bisect(self._sorted, tokens.tobytes())
        neighbours = self._sorted[max(place - 1, 0) : place + 1]
        length, key = max(
            ((common_prefix(self._entries[key].tokens, tokens), key) for key in neighbours), default=(0, b"")
        )
        return self._entries.get(key), length

    def forks(self, prompts: Sequence[ModelInput]) -> list[ModelInput]:
        """Prefixes whose states are worth keeping: where the prompts part from each other, or from an entry."""
        if not self.state_size:
            return []
        between = min((common_prefix(prompts[0].key, other.key) for other in prompts[1:]), default=0)
        forks = {}
        for prompt in prompts:
            length = max(between, self.nearest(prompt.key)[1]) // _FORK_STEP * _FORK_STEP
            length = next((medium.stop for medium in prompt.media if medium.start < length < medium.stop), length)
            if length > self.match(prompt.key)[1] + _FORK_STEP:
                forks[prompt.key[:length].tobytes()] = prompt.head(length)
        return list(forks.values())

    def add(self, entry: Entry) -> None:
        key = entry.tokens.tobytes()
        if key in self._entries or (self.state_size and entry.state is None):
            return
        earlier, length = self.match(entry.tokens)
        if earlier and len(earlier.pieces) > 1 and length == len(earlier.tokens):  # This turn holds the one before.
            self._remove(earlier.tokens.tobytes())
        self._entries[key] = entry
        bisect.insort(self._sorted, key)
        self.size += self.state_size
        for piece in entry.pieces:
            self._uses[id(piece)] += 1
            self.size += len(piece) * (self._uses[id(piece)] == 1)
        while self.size > self.capacity:
            self._remove(next(iter(self._entries)))

    def _remove(self, key: bytes) -> None:
        del self._sorted[bisect.bisect_left(self._sorted, key)]
        self.size -= self.state_size
        for piece in self._entries.pop(key).pieces:
            self._uses[id(piece)] -= 1
            if not self._uses[id(piece)]:
                del self._uses[id(piece)]
                self.size -= len(piece)
