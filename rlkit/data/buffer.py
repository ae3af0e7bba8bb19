"""A replay buffer of whole groups or episodes. Importing this module imports torchrl."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.data.batch import Leaves, check_episodes, check_joinable, check_rows, require
from rlkit.data.episodes import ROLE_STRIDE
from rlkit.data.packing import pack, unpack
from rlkit.data.storage import load_state, save_state
from rlkit.errors import InputError
from rlkit.process import keeping_environment, keeping_start_method

with keeping_start_method(), keeping_environment():
    import torchrl.data

BUFFER_VERSION = 2
_VERSIONS = ("tokens", "policy_version")


@dataclass
class _Entry:
    """One group or episode, packed. ``version`` is that of its oldest sampled token."""

    id: int
    rows: Leaves
    version: float
    priority: float
    uses: int = 0


class _Draws(torchrl.data.RandomSampler):
    """Without replacement, each with a chance in proportion to priority ** alpha."""

    def __init__(self, alpha: float) -> None:
        super().__init__()
        self.alpha = alpha

    def sample(self, storage: Any, batch_size: int) -> tuple[Tensor, dict[str, Any]]:
        priority = torch.tensor([entry.priority for entry in storage[:]], dtype=torch.float64)
        # A race of exponential clocks: the order in which they ring is that of draws without replacement.
        times = torch.empty_like(priority).exponential_(generator=self._rng).log() - torch.xlogy(self.alpha, priority)
        return times.argsort(stable=True)[:batch_size].sort().values, {}


class ReplayBuffer(torchrl.data.ReplayBuffer):
    """Stores copies of rows of any length, and samples batches of whole groups without replacement.

    Sizes count groups, or episodes with ``unit="episode"``. The roles of each stay together. Compute
    advantages before the buffer.

    Args:
        capacity: The maximum size. Beyond it, the oldest are evicted.
        unit: Whether groups or episodes are stored and sampled as a whole.
        batch_size: What ``sample`` draws by default.
        max_uses: Evict an entry after it has been sampled this many times.
        max_staleness: Evict an entry that has a token generated more than this many versions of ``policy`` ago.
        policy: Staleness is measured from its ``version``.
        alpha: A chance of being drawn is in proportion to ``priority ** alpha``; 0 ignores priorities.
        seed: The seed for sampling.
    """

    def __init__(
        self,
        capacity: int,
        *,
        unit: Literal["group", "episode"] = "group",
        batch_size: int | None = None,
        max_uses: int | None = None,
        max_staleness: int | None = None,
        policy: Any = None,
        alpha: float = 1.0,
        seed: int = 0,
    ) -> None:
        limits = {"capacity": (capacity, 1), "max_uses": (max_uses, 1), "max_staleness": (max_staleness, 0)}
        for name, (value, least) in (limits | {"alpha": (alpha, 0)}).items():
            if value is not None and not value >= least:
                raise InputError(f"{name} must be at least {least}, not {value}.")
        if unit not in ("group", "episode"):
            raise InputError(f'A buffer\'s unit is "group" or "episode", not {unit!r}.')
        if (max_staleness is None) != (policy is None):
            raise InputError("max_staleness is counted in versions of a policy. Pass both, or neither.")
        self.capacity, self.unit, self.max_uses = capacity, unit, max_uses or math.inf
        self.max_staleness, self.policy, self.generator = max_staleness, policy, torch.Generator().manual_seed(seed)
        super().__init__(
            storage=torchrl.data.ListStorage(capacity),
            sampler=_Draws(alpha),
            collate_fn=_collate,
            batch_size=batch_size,
            generator=self.generator,
        )

    def __len__(self) -> int:
        return len(self._live())

    def extend(self, batch: TensorDict) -> Tensor:
        """Store a batch, and return the ids of its groups.

        A group's priority is the highest in its rows' ``priority``. Without one, it is the highest in the buffer.
        """
        with self._replay_lock:
            held = self._live()
            new = self._split(batch, max((entry.priority for entry in held), default=0) or 1.0)
            if new:
                check_episodes(batch)
            if twice := {entry.id for entry in new} & {entry.id for entry in held}:
                raise InputError(f"The buffer already holds {self.unit} {min(twice)}. Add each once, and whole.")
            if held and new:
                check_joinable([held[0].rows, new[0].rows])
            self._keep(held + new)
        return torch.tensor([entry.id for entry in new], dtype=torch.int64)

    add = extend

    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        """A new batch of ``batch_size`` groups, or of all if there are fewer. The info's ``index`` has their ids."""
        size = self.batch_size if batch_size is None else batch_size
        if size is None or size < 1:
            raise InputError(f"Give sample, or the buffer, a batch_size of at least 1, not {size}.")
        with self._replay_lock:
            if not (held := self._live()):
                raise InputError("The buffer is empty: all that it held is stale or used up. Check len(buffer) first.")
            batch, info = super().sample(size, return_info=True)
            drawn = [held[i] for i in info["index"].tolist()]
            for entry in drawn:
                entry.uses += 1
        return (batch, {"index": torch.tensor([entry.id for entry in drawn])}) if return_info else batch

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set priorities by id. A repeated id gets the higher priority, and an evicted one is ignored."""
        ids, values = torch.broadcast_tensors(torch.as_tensor(index).cpu().reshape(-1), _priorities(priority))
        held = {entry.id for entry in self._live()}
        numbers = [number if number in held else number % ROLE_STRIDE for number in ids.tolist()]
        wanted = dict(sorted(zip(numbers, values.tolist(), strict=True)))
        for entry in self._live():
            entry.priority = wanted.get(entry.id, entry.priority)

    def state_dict(self) -> dict[str, Any]:
        """Plain values, tensors and one batch, for ``save_state``."""
        with self._replay_lock:
            held = self._live()
            return {
                "unit": self.unit,
                "batch": _collate(held) if held else None,
                "entries": [[entry.id, entry.priority, entry.uses] for entry in held],
                "random": self.generator.get_state(),
                "version": getattr(self.policy, "version", None),
            }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the policy's weights first: from its present version on, rows are as stale as they were when saved."""
        if state["unit"] != self.unit:
            raise InputError(f'The saved buffer has unit="{state["unit"]}", and this one unit="{self.unit}".')
        if len(state["entries"]) > self.capacity:
            raise InputError(f"The saved buffer needs a capacity of {len(state['entries'])}, not {self.capacity}.")
        entries: dict[int, _Entry] = {}
        if (batch := state["batch"]) is not None:
            if self.policy is not None and state["version"] is not None:
                shift = (self.policy.version - state["version"]) * batch["tokens", "sampled"]
                batch = batch.exclude(_VERSIONS).set(_VERSIONS, batch[_VERSIONS] + shift)
            entries = {entry.id: entry for entry in self._split(batch, 1.0)}
        for number, priority, uses in state["entries"]:
            entries[number].priority, entries[number].uses = priority, uses
        self._keep([entries[number] for number, _, _ in state["entries"]])
        self.generator.set_state(state["random"])

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Write one file, with no pickle. ``save`` is the same."""
        save_state(self.state_dict(), path, "replay buffer", BUFFER_VERSION)

    def loads(self, path: str | os.PathLike[str]) -> None:
        """Replace the contents with those of a file. ``load`` is the same."""
        self.load_state_dict(load_state(path, "replay buffer", BUFFER_VERSION))

    def _live(self) -> list[_Entry]:
        with self._replay_lock:
            return self._keep(self.storage[:])

    def _keep(self, entries: list[_Entry]) -> list[_Entry]:
        """Hold what can still be drawn, oldest first. A ring would overwrite live entries while dead ones stayed."""
        oldest = -math.inf if self.policy is None else self.policy.version - self.max_staleness
        kept = [entry for entry in entries if entry.uses < self.max_uses and entry.version >= oldest][-self.capacity :]
        self.storage.set(slice(None), kept)
        return kept

    def _split(self, batch: TensorDict, default_priority: float) -> list[_Entry]:
        if not len(batch):
            return []
        check_rows(batch)
        versions = [math.inf] * len(batch)
        if self.policy is not None:
            require(batch, [_VERSIONS], "max_staleness")
            versions = batch[_VERSIONS].double().where(batch["tokens", "sampled"], math.inf).amin(1).tolist()
        priorities = [default_priority] * len(batch)
        if (given := batch.get("priority", None)) is not None:
            priorities = _priorities(given.tolist()).tolist()
        members: dict[int, list[int]] = {}
        ids = batch[self.unit] if batch.get("role", None) is None else batch[self.unit].fmod(ROLE_STRIDE)
        for row, number in enumerate(ids.tolist()):
            members.setdefault(number, []).append(row)
        # A loss weight holds for one optimiser step's rows alone.
        packs = pack(batch.exclude("loss_weight"), list(members.values()))
        return [
            _Entry(number, own, min(versions[row] for row in rows), max(priorities[row] for row in rows))
            for (number, rows), own in zip(members.items(), packs, strict=True)
        ]


def _priorities(values: Any) -> Tensor:
    priorities = torch.as_tensor(values, dtype=torch.float64).detach().cpu().reshape(-1)
    if (bad := ~(priorities.isfinite() & (priorities >= 0))).any():
        raise InputError(f"A priority must be finite and 0 or more, not {float(priorities[bad][0])}.")
    return priorities


def _collate(entries: Sequence[_Entry]) -> TensorDict:
    return unpack([entry.rows for entry in entries])
