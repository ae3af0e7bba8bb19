"""What transforms have in common."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase

from rlkit.data import require
from rlkit.data.batch import Key, check_episodes


class Transform(TensorDictModuleBase):
    """Takes a batch and returns one. A subclass sets ``in_keys`` and ``out_keys``, and implements ``transform``.

    Transforms chain in a ``TensorDictSequential``. Any function from batch to batch works in their place.
    """

    in_keys: Sequence[Key] = ()
    out_keys: Sequence[Key] = ()

    @torch.no_grad()
    def forward(self, batch: TensorDict) -> TensorDict:
        require(batch, self.in_keys, type(self).__name__)
        if "episode" in self.in_keys:
            check_episodes(batch)
        return self.transform(batch)

    def transform(self, batch: TensorDict) -> TensorDict:
        """Write ``out_keys`` into ``batch`` and return it, or return some of its rows."""
        raise NotImplementedError
