import random
import re

import cloudpickle
import pytest

from rlkit.envs import check_env, gym_tasks, reasoning_gym_tasks, textarena_tasks
from rlkit.errors import InputError


def say(text):
    return {"role": "assistant", "content": text}


def begin(task):
    env = cloudpickle.loads(cloudpickle.dumps(task.env))()
    return env, env.reset(task)


def test_a_gymnasium_episode_equals_the_envs_own():
    gymnasium = pytest.importorskip("gymnasium")
    tasks, rng = gym_tasks("Blackjack-v1", size=30, parse_action=int, instructions="0 or 1?"), random.Random(0)
    assert check_env(tasks) == []
    for task in tasks:
        (env, prompt), own = begin(task), gymnasium.make("Blackjack-v1")
        assert prompt == f"0 or 1?\n\n{own.reset(seed=task.row['env_seed'])[0]}"
        for invalid in ("hit", "7", "9" * 40):
            step = env.step(say(invalid))
            assert step.messages.startswith("Invalid action") and not step.done
        while not step.done:
            action = rng.randrange(2)
            step, (observation, reward, terminated, _, _) = env.step(say(str(action))), own.step(action)
            assert (step.reward, step.done, step.messages) == (
                reward,
                terminated,
                () if terminated else str(observation),
            )
    with pytest.raises(InputError, match="parse_action"):
        gym_tasks("Blackjack-v1")


def test_a_text_env_gets_the_reply_without_reasoning_and_truncation_ends_it():
    class Echo:
        def reset(self, seed):
            return "Say yes.", {}

        def step(self, action):
            return action, action == "yes", False, True, {}

    train, test = (gym_tasks(Echo, split) for split in ("train", "test"))
    step = begin(train.draw())[0].step(say("<think>no</think> yes"))
    assert (step.reward, step.done) == (1, True)
    assert not {task.row["env_seed"] for task in train} & {task.row["env_seed"] for task in test}


@pytest.mark.slow
def test_a_textarena_game_shows_only_news_and_pays_at_the_end():
    textarena = pytest.importorskip("textarena")
    tasks, outside = textarena_tasks(game="GuessTheNumber-v0", size=10), random.getstate()
    assert check_env(tasks, ["[3]", "[11]", "pass"]) == []
    assert random.getstate() == outside
    for task in tasks:
        (env, prompt), low, high = begin(task), 1, 20
        assert "between 1 and 20" in prompt
        while not (step := env.step(say(f"[{(guess := (low + high) // 2)}]"))).done:
            hint = re.fullmatch(r"The target number is (higher|lower)\.", step.messages)[1]
            low, high = (guess + 1, high) if hint == "higher" else (low, guess - 1)
        own = textarena.make("GuessTheNumber-v0")
        own.reset(num_players=1, seed=task.row["env_seed"])
        assert (step.reward, guess) == (1, own.game_number)


@pytest.mark.slow
def test_a_two_player_game_pays_the_models_seat():
    pytest.importorskip("textarena")

    def first_free(observation):
        return re.search(r"\[\d\]", observation.rpartition("Available Moves")[2])[0]

    rewards = set()
    for task in textarena_tasks(game="TicTacToe-v0", opponent=first_free, size=10):
        env, seen = begin(task)
        seat = int(re.search(r"You are Player (\d)", seen)[1])
        while not (step := env.step(say(first_free(seen)))).done:
            seen = step.messages
        rewards.add((seat, step.reward))
    assert rewards == {(0, 1), (1, -1)}
    for game in ("TicTacToe-v0", "NoSuchGame-v0"):
        with pytest.raises(InputError, match=game):
            textarena_tasks(game=game)


@pytest.mark.slow
def test_reasoning_gym_problems_are_split_and_graded():
    pytest.importorskip("reasoning_gym")
    train, test = (reasoning_gym_tasks(split, dataset="chain_sum", max_digits=2) for split in ("train", "test"))
    assert len(test) == 200 and not {task.prompt for task in train} & {task.prompt for task in test}
    for task in list(cloudpickle.loads(cloudpickle.dumps(test)))[:20]:
        value = eval(re.search(r": (.*) =", task.prompt)[1])
        replies = [f"<answer>{text}</answer>" for text in (value, value + 1, f"{value} or {value + 1}")] + [""]
        assert task.rubric.submit(completions=replies, entry=[task.row["entry"]] * 4).result().total == [1, 0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options, message",
    [
        ({"dataset": "no_such"}, "not registered"),
        ({"colour": 1}, "colour"),
        ({"dataset": "countdown"}, "outside any sandbox"),
        ({"dataset": "spiral_matrix"}, "outside any sandbox"),
    ],
)
def test_reasoning_gym_refuses_bad_settings_and_graders_that_run_the_answer(options, message):
    pytest.importorskip("reasoning_gym")
    with pytest.raises(InputError, match=message):
        reasoning_gym_tasks(**options)
