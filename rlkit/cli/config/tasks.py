from __future__ import annotations

import functools
import inspect
import itertools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import rlkit
from rlkit.cli.config.base import CODE, NAME_OR_PATH
from rlkit.cli.config.data import DataConfig
from rlkit.cli.config.prompts import PromptConfig
from rlkit.cli.plugins import as_file, resolve
from rlkit.errors import InputError

_DEFAULT_ENV = "arithmetic"
_REWARD_TIMEOUT = 300.0
_HELD_OUT_SEED = 2**63
"""Beyond any --seed."""
_WHAT_ENV_IS = "Name an env class, or a function of split and seed that returns Tasks or a Mixture."

HeldOut: TypeAlias = "rlkit.Tasks | dict[str, rlkit.Tasks] | None"


@dataclass(kw_only=True)
class TaskConfig(PromptConfig, DataConfig):
    reward: list[str] = field(default_factory=list, metadata=CODE)
    """Reward functions, each a built-in name, file.py:function or package.module:function."""
    reward_weights: list[float] = field(default_factory=list)
    """The weight of each reward function in the total; 1 by default."""
    eval_reward: list[str] = field(default_factory=list, metadata=CODE)
    """Reward functions for evaluation, each of weight 1, instead of those of training."""
    reward_timeout: float = _REWARD_TIMEOUT
    """Seconds after which a call of a reward counts as failed."""
    env: str | None = field(default=None, metadata=CODE)
    """A built-in task, or file.py:name of an environment class or of a function that returns Tasks. With neither this
    nor --data, the task is generated sums."""
    env_options: dict[str, Any] = field(default_factory=dict, metadata=NAME_OR_PATH)
    """Keyword arguments for --env, such as {count: 4}."""
    environment_factory: str | None = field(default=None, metadata=CODE)
    """file.py:name of an environment class written for TRL, or of a dict of them."""
    tools: list[str] = field(default_factory=list, metadata=CODE)
    """Tools for the model, each a built-in name or file.py:function."""
    agent: str | None = field(default=None, metadata=CODE)
    """An agent that runs each episode: file.py:function, called with (task, endpoint), or a command in quotes."""

    needs_reward = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.reward_timeout <= 1e6:
            raise InputError(f"--reward_timeout must be above 0 and at most 1e6, not {self.reward_timeout}.")
        self.only_with(self.reward, "--reward", "reward_weights")
        self.only_with(self.env, "--env", "env_options")
        self.only_with(not self.agent, "no --agent, which brings its own", "tools")
        self.only_with(not (self.env or self.agent), "no --env and no --agent", "environment_factory")
        if self.needs_reward and self.data and not (self.reward or self.env or self.agent or self.environment_factory):
            raise InputError("--data needs --reward: a built-in name such as math_answer, or file.py:function.")

    @property
    def on_default_task(self) -> bool:
        return not (self.data or self.agent or self.environment_factory) and self.env in (None, _DEFAULT_ENV)

    @property
    def evaluates(self) -> bool:
        """Whether an evaluation is asked for, by any flag that is about one."""
        return any(name.startswith("eval_") for name in self.given())

    def code_files(self) -> list[str]:
        names = (*self.reward, *self.eval_reward, *self.tools, self.env, self.agent, self.environment_factory)
        files = (as_file(name).rpartition(":")[0] for name in names if name)
        return super().code_files() + [file for file in files if file.lower().endswith(".py")]

    def build_tasks(self) -> tuple[rlkit.Tasks, HeldOut]:
        """The tasks to train on, and any that are held out: a dict, if ``--eval_data`` names its sets."""
        if (self.data or self.agent or self.environment_factory) and not self.env:
            return self._from_rows(None)
        make = resolve(self.env or _DEFAULT_ENV, rlkit.envs.BUILT_IN, "--env")
        if not callable(make):
            raise InputError(f"--env {self.env} is neither a class nor a function. {_WHAT_ENV_IS}")
        if not hasattr(make, "reset") and "split" in inspect.signature(make).parameters:
            return self._ready_made(make)
        return self._from_rows(functools.partial(make, **self._options(make)))

    def to_evaluate(self, tasks: Iterable[rlkit.envs.Task]) -> Iterable[rlkit.envs.Task]:
        return tasks if self.eval_prompts is None else list(itertools.islice(tasks, self.eval_prompts))

    def _from_rows(self, env: Any) -> tuple[rlkit.Tasks, HeldOut]:
        self.only_with(self.reward or self.eval_reward, "--reward", "reward_timeout")
        settings: dict[str, Any] = {"env": self._with_tools(env), "agent": self._agent()}
        settings |= self.data_settings() | self.values("system_prompt")
        read: Callable[..., rlkit.Tasks] = functools.partial(rlkit.Tasks, **settings)
        train = read(self.data or [{}], self._rubric("train") or (), split=self.split)
        read = functools.partial(read, rewards=self._rubric("test") or ())
        if self.evaluates and not (self.data or self.eval_data):  # The env deals its problems by seeds: hold some out.
            return train, read([{}] * (self.eval_prompts or rlkit.tasks.splits.TEST_SIZE), seed=_HELD_OUT_SEED)
        return train, self.read_held_out(lambda source, split: read(source, split=split))

    def _ready_made(self, make: Any) -> tuple[rlkit.Tasks, HeldOut]:
        self.only_with(False, "--data, and no ready-made --env", "split", "eval_split", "prompt_column", "columns")
        given: dict[str, Any] = {"seed": self.seed} if _takes(make, "seed") else {}
        own_data = self.data or self.eval_data
        if own_data and "eval_data" not in inspect.signature(make).parameters:
            raise InputError(
                f"--env {self.env or _DEFAULT_ENV} makes its own problems, and takes no --data or --eval_data."
            )

        def build(split: str, eval_data: Any = None) -> rlkit.Tasks:
            data = {"data": self.data, "eval_data": eval_data} if own_data else {}
            tasks = make(**self._options(make, split=split, **given, **data))
            if not hasattr(tasks, "draw"):
                raise InputError(f"--env {self.env} returned {tasks!r:.80}. {_WHAT_ENV_IS}")
            self._apply_flags(tasks, split)
            return tasks

        # Given no eval_data, the maker would hold out a part of the user's file.
        any_set = next(iter(self.eval_data.values())) if isinstance(self.eval_data, dict) else self.eval_data
        train = build("train", any_set or self.data)
        return train, self.read_held_out(lambda source, _: build("test", source)) if own_data else build("test")

    def _apply_flags(self, tasks: Any, split: str) -> None:
        if not isinstance(tasks, rlkit.Tasks):
            flags = ("reward", "eval_reward", "reward_timeout", "tools", "agent", "system_prompt")
            self.only_with(False, "an --env that returns Tasks. For a mixture, set it in its file", *flags)
            return
        tasks.env = self._with_tools(tasks.env)
        if self.agent:
            tasks.set_agent(self._agent())
        if self.system_prompt is not None:
            tasks.system_prompt = self.system_prompt
        if rubric := self._rubric(split):
            tasks.set_rewards(rubric)
        self.only_with(tasks.rubric or self.eval_reward, "--reward", "reward_timeout")
        if tasks.rubric and self.reward_timeout != _REWARD_TIMEOUT:
            tasks.rubric.timeout = self.reward_timeout

    def _options(self, make: Any, **given: Any) -> dict[str, Any]:
        try:
            inspect.signature(make).bind(**given, **self.env_options)
        except TypeError as error:
            raise InputError(f"--env_options does not fit --env {self.env}: {error}.") from None
        return given | self.env_options

    def _rubric(self, split: str) -> rlkit.rewards.Rubric | None:
        flag, weights = ("eval_reward", []) if split == "test" and self.eval_reward else ("reward", self.reward_weights)
        functions = [resolve(name, rlkit.rewards.BUILT_IN, f"--{flag}") for name in getattr(self, flag)]
        return rlkit.rewards.Rubric(functions, weights or None, self.reward_timeout) if functions else None

    def _agent(self) -> Any:
        if not self.agent:
            return None
        file, _, name = self.agent.rpartition(":")
        is_function = name.isidentifier() and (" " not in file or os.path.isfile(file))
        return resolve(self.agent, {}, "--agent") if file and is_function else rlkit.episodes.Command(self.agent)

    def _with_tools(self, env: Any) -> Any:
        tools = [resolve(name, rlkit.envs.TOOLS, "--tools") for name in self.tools]
        if self.environment_factory:
            return rlkit.envs.TRLEnv(resolve(self.environment_factory, {}, "--environment_factory"), tools)
        if not tools:
            return env
        if env is not None:
            raise InputError(f"--tools does not apply to --env {self.env}, which plays its own turns.")
        return functools.partial(rlkit.ToolEnv, tools)


def _takes(function: Any, name: str) -> bool:
    return any(p.name == name or p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())
