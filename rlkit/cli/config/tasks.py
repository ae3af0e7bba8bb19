from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

import rlkit
from rlkit.cli.config.base import PATH, BaseConfig
from rlkit.cli.plugins import resolve
from rlkit.errors import InputError

DEFAULT_ENV = "arithmetic"
_HELD_OUT_SEED = 2**63
"""Beyond any --seed."""
_WHAT_ENV_IS = "Name an env class, or a function of split and seed that returns Tasks or a Mixture."


@dataclass(kw_only=True)
class TaskConfig(BaseConfig):
    data: str | None = field(default=None, metadata=PATH)
    """The prompts: a JSONL, JSON, CSV, TSV or Parquet file, or a hub id. Without it or env: generated sums."""
    split: str | None = None
    """The split of a hub dataset."""
    eval_data: str | None = field(default=None, metadata=PATH)
    """Held-out prompts, in the same form."""
    eval_split: str | None = None
    """The held-out split of a hub dataset."""
    prompt_column: str | None = None
    """By default the first of prompt, question and problem."""
    columns: dict[str, str] = field(default_factory=dict)
    """New names for columns, as {old: new}."""
    system_prompt: str | None = None
    """Put before each prompt that has no system message."""
    reward: list[str] = field(default_factory=list, metadata=PATH)
    """Reward functions, each a built-in name or file.py:function."""
    reward_weights: list[float] = field(default_factory=list)
    """One for each reward; 1 by default."""
    reward_timeout: float = 300.0
    """Seconds after which a call of a reward counts as failed."""
    env: str | None = field(default=None, metadata=PATH)
    """A built-in task, or file.py:name of an env class or of a function that makes tasks."""
    env_options: dict[str, Any] = field(default_factory=dict, metadata=PATH)
    """Keyword arguments for it."""
    tools: list[str] = field(default_factory=list, metadata=PATH)
    """Tools for the model, each a built-in name or file.py:function."""

    needs_reward = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1e-3, "reward_timeout")
        self.only_with(self.reward, "--reward", "reward_weights")
        self.only_with(self.env, "--env", "env_options")
        self.only_with(self.data, "--data", "split", "eval_split")
        self.only_with(self.data or self.eval_data, "--data", "prompt_column", "columns")
        if self.needs_reward and self.data and not (self.reward or self.env):
            raise InputError("--data needs --reward: a built-in name such as math_answer, or file.py:function.")

    @property
    def on_default_task(self) -> bool:
        return not self.data and self.env in (None, DEFAULT_ENV)

    @property
    def evaluates(self) -> bool:
        """Whether an evaluation is asked for, by any flag that is about one."""
        return any(getattr(self, f.name) != f.default for f in fields(self) if f.name.startswith("eval_"))

    def build_tasks(self) -> tuple[rlkit.Tasks, rlkit.Tasks | None]:
        """The tasks to train on, and any that are held out."""
        make = resolve(self.env or DEFAULT_ENV, rlkit.envs.BUILT_IN, "--env") if self.env or not self.data else None
        if make is not None and not callable(make):
            raise InputError(f"--env {self.env} is neither a class nor a function. {_WHAT_ENV_IS}")
        if make is not None and not hasattr(make, "reset") and "split" in inspect.signature(make).parameters:
            return self._ready_made(make)
        env = make and functools.partial(make, **self._options(make))
        train = self._read(self.data or [{}], self.split, env)
        held_out = self.eval_data or (self.eval_split and self.data)
        if self.evaluates and not (self.data or held_out):  # The env deals its problems by seeds: hold some out.
            count = getattr(self, "eval_prompts", None) or rlkit.envs.splits.TEST_SIZE
            test = self._read([{}] * count, None, env)
            test.seed = _HELD_OUT_SEED
            return train, test
        return train, self._read(held_out, self.eval_split, env) if held_out else None

    @staticmethod
    def first_prompts(tasks: Iterable[rlkit.envs.Task], count: int | None) -> Iterable[rlkit.envs.Task]:
        return tasks if count is None else list(itertools.islice(tasks, count))

    def _read(self, source: Any, split: str | None, env: Any) -> rlkit.Tasks:
        return rlkit.Tasks(
            source,
            self._rubric() or (),
            env=self._with_tools(env),
            system_prompt=self.system_prompt,
            prompt_column=self.prompt_column,
            columns=self.columns,
            split=split,
            seed=self.seed,
        )

    def _ready_made(self, make: Any) -> tuple[rlkit.Tasks, rlkit.Tasks | None]:
        self.only_with(False, "--data, and no ready-made --env", "split", "eval_split", "prompt_column", "columns")
        if (self.data or self.eval_data) and "test_data" not in inspect.signature(make).parameters:
            raise InputError(
                f"--env {self.env or DEFAULT_ENV} makes its own problems, and takes no --data or --eval_data."
            )

        # Given no test_data, the maker would hold out a part of the user's file.
        files = {"data": self.data, "test_data": self.eval_data or self.data} if self.data or self.eval_data else {}

        def build(split: str) -> rlkit.Tasks:
            seed = {"seed": self.seed} if _takes(make, "seed") else {}
            tasks = make(**self._options(make, split=split, **seed, **files))
            if not hasattr(tasks, "draw"):
                raise InputError(f"--env {self.env} returned {tasks!r:.80}. {_WHAT_ENV_IS}")
            if not (self.reward or self.tools or self.system_prompt is not None):
                return tasks
            if not isinstance(tasks, rlkit.Tasks):
                raise InputError(
                    "--reward, --tools and --system_prompt do not apply to a mixture. Set them in its file."
                )
            tasks.env = self._with_tools(tasks.env)
            tasks.system_prompt = tasks.system_prompt if self.system_prompt is None else self.system_prompt
            if rubric := self._rubric():
                rubric.check(tasks.rows.columns)
                tasks.rubric = rubric
            return tasks

        return build("train"), build("test") if self.eval_data or not self.data else None

    def _options(self, make: Any, **given: Any) -> dict[str, Any]:
        try:
            inspect.signature(make).bind(**given, **self.env_options)
        except TypeError as error:
            raise InputError(f"--env_options does not fit --env {self.env}: {error}.") from None
        return given | self.env_options

    def _rubric(self) -> rlkit.rewards.Rubric | None:
        functions = [resolve(name, rlkit.rewards.BUILT_IN, "--reward") for name in self.reward]
        return rlkit.rewards.Rubric(functions, self.reward_weights or None, self.reward_timeout) if functions else None

    def _with_tools(self, env: Any) -> Any:
        if not self.tools:
            return env
        if env is not None:
            raise InputError(f"--tools does not apply to --env {self.env}, which plays its own turns.")
        return functools.partial(rlkit.ToolEnv, [resolve(name, rlkit.envs.TOOLS, "--tools") for name in self.tools])


def _takes(function: Any, name: str) -> bool:
    return any(p.name == name or p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())
