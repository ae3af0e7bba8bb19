"""Gymnasium-style envs, played in text and pictures."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from rlkit.chat.messages import standard
from rlkit.envs.adapters.seeds import seed_of, seeded_tasks
from rlkit.envs.env import Step
from rlkit.errors import InputError, import_extra
from rlkit.rewards.text import reply
from rlkit.tasks.messages import Message, Prompt
from rlkit.tasks.task import Task
from rlkit.tasks.tasks import Tasks


class GymEnv:
    """Plays anything with Gymnasium's ``reset(seed=...)`` and five-valued ``step``.

    Args:
        make: Makes the env, or is its id in Gymnasium's registry.
        instructions: Put before the task's prompt, if any, and the first observation.
        describe: Turns an observation into text, a PIL image, or a list of these.
        parse_action: Turns a reply, less its reasoning, into an action. If it raises ``ValueError``, the model
            reads the error and tries again, and the turn earns ``invalid_reward``.
        invalid_reward: Keep this at or below the reward of a valid step, or the model will learn to stall.
    """

    def __init__(
        self,
        make: Callable[[], Any] | str,
        instructions: str = "",
        describe: Callable[[Any], Any] = str,
        parse_action: Callable[[str], Any] = str,
        invalid_reward: float = 0.0,
    ) -> None:
        self.env = import_extra("gymnasium", "gymnasium").make(make) if isinstance(make, str) else make()
        self.instructions, self.describe = instructions, describe
        self.parse_action, self.invalid_reward = parse_action, invalid_reward
        space = getattr(self.env, "action_space", None)
        if parse_action is str and hasattr(space, "n"):
            self.close()
            raise InputError(f"This env's actions are {space}, not text. Pass parse_action, such as int.")

    def reset(self, task: Task) -> Prompt:
        observation, _ = self.env.reset(seed=seed_of(task))
        if not isinstance(task.prompt, str | None):
            raise InputError(f"{task.origin}: GymEnv takes a prompt of plain text, not of messages.")
        return self._shown(observation, "\n\n".join(filter(None, [self.instructions, task.prompt])))

    def step(self, message: Message) -> Step:
        try:
            action = self.parse_action(reply(message).strip())
            if (
                not isinstance(action, str)
                and hasattr(self.env, "action_space")
                and action not in self.env.action_space
            ):
                raise ValueError(f"{action} is not in {self.env.action_space}")
        except (ValueError, OverflowError) as error:
            return Step(f"Invalid action: {error}", self.invalid_reward, metrics={"env/invalid_actions": 1})
        observation, reward, terminated, truncated, _ = self.env.step(action)
        done = bool(terminated or truncated)
        return Step(() if done else self._shown(observation), float(reward), done, {"env/invalid_actions": 0})

    def _shown(self, observation: Any, before: str = "") -> Prompt:
        if isinstance(described := self.describe(observation), str):
            return "\n\n".join(filter(None, [before, described]))
        parts = described if isinstance(described, list) else [described]
        return [standard({"role": "user", "content": [before and f"{before}\n\n", *parts]})]

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def gym_tasks(
    make: Callable[[], Any] | str, split: str = "train", seed: int = 0, *, size: int = 5000, **options: Any
) -> Tasks:
    """One task per seed of a Gymnasium-style env. ``options`` go to ``GymEnv``."""
    env = functools.partial(GymEnv, make, **options)
    env().close()
    return seeded_tasks(env, split, seed, size)
