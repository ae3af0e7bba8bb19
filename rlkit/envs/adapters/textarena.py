"""TextArena's games."""

from __future__ import annotations

import contextlib
import functools
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

from rlkit.envs.adapters.seeds import seed_of, seeded_tasks
from rlkit.envs.env import Step
from rlkit.errors import InputError, RunError, import_extra
from rlkit.rewards.text import reply
from rlkit.tasks.messages import Message
from rlkit.tasks.task import Task
from rlkit.tasks.tasks import Tasks

_GLOBAL_RANDOM = threading.Lock()


class TextArenaEnv:
    """One game. Each turn shows the model only what is new, and the last gives the game's reward.

    Args:
        game: Its id, such as ``"GuessTheNumber-v0"``.
        opponent: For a two-player game: takes the other player's observation, as TextArena's agents do, and returns
            its move. The task's seed picks the model's seat.
        options: Go to ``textarena.make``.
    """

    def __init__(self, game: str, opponent: Callable[[str], str] | None = None, **options: Any) -> None:
        self.game, self.opponent, self.options = game, opponent, options

    def reset(self, task: Task) -> str:
        self._textarena = import_extra("textarena", "textarena")
        seed, players = seed_of(task), 2 if self.opponent else 1
        self._random_state = random.Random(seed).getstate()
        self._seat = seed % players
        try:
            with self._own_randomness():
                self.env = self._textarena.make(self.game, **self.options)
                self.env.reset(num_players=players, seed=seed)
        except (AssertionError, TypeError, ValueError) as error:
            raise InputError(
                f"TextArena cannot start {self.game} for {players} player(s): {error} "
                "Check the game's id and options; a two-player game needs an opponent."
            ) from error
        if self._opponent_ends_it():
            raise RunError(f"The opponent ended {self.game} before the model's first turn. Are its moves valid?")
        return self._news()

    def step(self, message: Message) -> Step:
        if self._move(reply(message).strip()) or self._opponent_ends_it():
            rewards, _ = self.env.close()
            return Step(reward=float(rewards[self._seat]) if rewards else None, done=True)
        return Step(self._news())

    def _move(self, action: str) -> bool:
        with self._own_randomness():
            return bool(self.env.step(action)[0])

    def _opponent_ends_it(self) -> bool:
        while self.opponent and self.env.state.current_player_id != self._seat:
            if self._move(self.opponent(self.env.get_observation()[1])):
                return True
        return False

    def _news(self) -> str:
        # The game's wrappers repeat the whole history, which the conversation already holds.
        echo = (self._seat, self._textarena.ObservationType.PLAYER_ACTION)
        lines = [
            text if sender == self._textarena.GAME_ID else f"[Player {sender}] {text}"
            for sender, text, kind in self.env.state.get_current_player_observation()
            if (sender, kind) != echo
        ]
        return "\n".join(lines) or "Your move."

    @contextlib.contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """Games seed and draw from the ``random`` module itself, so concurrent ones must take turns with it."""
        with _GLOBAL_RANDOM:
            outside = random.getstate()
            random.setstate(self._random_state)
            try:
                yield
            finally:
                self._random_state = random.getstate()
                random.setstate(outside)


def textarena_tasks(
    split: str = "train", seed: int = 0, *, game: str = "GuessTheNumber-v0", size: int = 5000, **options: Any
) -> Tasks:
    """One task per seed of a TextArena game. ``options`` go to ``TextArenaEnv``."""
    env = functools.partial(TextArenaEnv, game, **options)
    env().reset(Task(0, None))
    return seeded_tasks(env, split, seed, size)
