"""Classes as TRL's ``environment_factory`` takes them."""

import asyncio
import pickle

import pytest
from PIL import Image
from sdk_agents import QUESTION, collect, prompts, qwen, trained_texts

from rlkit import Collector, InputError, Tasks
from rlkit.cli.config import TaskConfig
from rlkit.cli.config.rollout import RolloutConfig
from rlkit.envs import TRLEnv

ROWS = [{"prompt": [{"role": "user", "content": QUESTION}], "target": 5}]


class Adding:
    made = 0

    def __init__(self):
        Adding.made += 1

    def reset(self, target, **kwargs):
        self.target, self.total, self.given = target, 0, kwargs
        return f" Reach {target}."

    def add(self, a: int, b: int) -> int:
        """Add two numbers to the total.

        Args:
            a: One.
            b: The other.
        """
        self.total += a + b
        return self.total

    def _hidden(self): ...

    @property
    def missing(self):
        return self.target - self.total


class Scored(Adding):
    async def get_reward(self):
        await asyncio.sleep(0)
        return self.total / 10


class Quiz:
    def reset(self, **kwargs):
        assert not kwargs
        return "Say hello."

    def get_reward(self):
        return 0.25


def reached(environments, **kwargs):
    assert all(env.given == {"prompt": ROWS[0]["prompt"]} for env in environments)
    assert len(set(map(id, environments))) == len(environments)
    return [float(env.missing == 0) for env in environments]


def test_methods_are_tools_and_get_reward_adds_to_the_rewards_that_read_the_instances():
    engine = qwen()
    batch = collect(Tasks(ROWS, reached, env=pickle.loads(pickle.dumps(TRLEnv(Scored)))), engine, num_generations=2)
    assert batch["reward"].tolist() == [1.5, 1.5] and trained_texts(batch)[1].endswith("It is 5.")
    first = prompts(engine)[0]
    assert f"{QUESTION} Reach 5.<|im_end|>" in first and first.count('"type": "function"') == 1


def test_an_instance_is_used_again_but_only_after_its_group_is_scored():
    before = Adding.made
    with Collector(Tasks(ROWS, reached, env=TRLEnv(Adding)), qwen(), prompts_per_step=2, num_generations=2) as batches:
        for _, batch in zip(range(3), batches, strict=False):
            assert batch["reward"].tolist() == [1] * 4
    assert Adding.made - before == 4


def test_a_column_picks_the_environment_which_may_have_no_prompt_and_no_tools():
    env = TRLEnv({"quiz": Quiz, "adding": Adding})
    engine = qwen(lambda prompt: "Hello.")
    assert collect(Tasks([{"environment": "quiz"}], env=env), engine)["reward"].tolist() == [0.25]
    assert prompts(engine)[0].startswith("<|im_start|>user\nSay hello.<|im_end|>")
    with pytest.raises(InputError, match="not one of: quiz, adding"):
        collect(Tasks([{"environment": "other"}], env=env), engine)


def test_the_flag_has_trls_name_and_takes_more_tools(tmp_path):
    (file := tmp_path / "trl_quiz.py").write_text(
        "class Quiz:\n    reset = lambda self: 'Hi.'\n    get_reward = lambda self: 1"
    )
    tasks, _ = TaskConfig(environment_factory=f"{file}:Quiz", tools=["calculator"]).build_tasks()
    engine = qwen(lambda prompt: "Hello.")
    assert collect(tasks, engine)["reward"].tolist() == [1] and "calculator" in prompts(engine)[0]
    with pytest.raises(InputError, match="--environment_factory applies only"):
        TaskConfig(environment_factory=f"{file}:Quiz", env="arithmetic")


def test_the_flag_takes_the_limits_of_turns():
    assert RolloutConfig(environment_factory="quiz.py:Quiz", max_turns=3).rollout_settings()["max_turns"] == 3


def test_reset_gets_pictures_as_pil_images():
    episode = TRLEnv(Adding)()
    episode.reset(Tasks([ROWS[0] | {"image": Image.new("L", (4, 4), 7)}], env=dict).draw())
    assert episode.environment.given["image"].getpixel((0, 0)) == 7
