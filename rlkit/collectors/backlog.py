"""Which groups go into a batch, so that none grows too stale and none is dropped."""

from __future__ import annotations

from rlkit.episodes import Group


class Backlog:
    """The groups that have been started and not yet taken, oldest first.

    A group that starts in step ``s`` is due in step ``s + max_staleness``. Each step takes at least ``per_step``
    groups, so the ``i``-th oldest that stays behind can be taken ``1 + i // per_step`` steps later.
    """

    def __init__(self, per_step: int, max_staleness: int) -> None:
        self.per_step, self.max_staleness = per_step, max_staleness
        self._due: dict[int, int] = {}
        self._finished: dict[int, Group] = {}

    def room(self, count: int) -> int:
        """How many groups to start, if ``count`` are about to be taken."""
        return self.max_staleness * self.per_step + count - len(self._due)

    def start(self, number: int, step: int) -> None:
        self._due[number] = step + self.max_staleness

    def finish(self, group: Group) -> None:
        self._finished[group.id] = group

    def take(self, count: int, step: int) -> list[Group]:
        """The oldest ``count`` finished groups; or none, while there are too few or an older one would be late."""
        chosen = dict.fromkeys([number for number in self._due if number in self._finished][:count])
        staying = (due for number, due in self._due.items() if number not in chosen)
        if len(chosen) < count or any(step + 1 + i // self.per_step > due for i, due in enumerate(staying)):
            return []
        for number in chosen:
            del self._due[number]
        return [self._finished.pop(number) for number in chosen]
