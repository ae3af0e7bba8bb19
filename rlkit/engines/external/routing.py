"""Which server gets a request."""

from __future__ import annotations

from collections.abc import Sequence

from rlkit.model_input import ModelInput

_REMEMBERED = 2048


class Router:
    """A prompt that repeats or extends an earlier one goes where that one went, and so finds its cache there."""

    def __init__(self) -> None:
        self._places: dict[bytes, int] = {}

    def __call__(self, prompt: ModelInput, loads: Sequence[int]) -> int:
        """A new prompt goes to the least loaded server."""
        tokens = prompt.key.tobytes()
        root = next((root for root in reversed(self._places) if tokens.startswith(root)), tokens)
        self._places[root] = place = self._places.pop(root, loads.index(min(loads)))
        if len(self._places) > _REMEMBERED:
            del self._places[next(iter(self._places))]
        return place
