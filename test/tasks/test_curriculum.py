import collections
import json
import math
import random

import pytest
from scripted import ScriptedEngine
from tiny import tiny_policy

from rlkit import AsyncCollector, Collector, InputError, Tasks
from rlkit.data import cat, column
from rlkit.tasks import DifficultyCurriculum, Mixture

CHANCES = [0.0] * 9 + [1.0] * 9 + [0.5] * 2


def play(curriculum, draws, chance, noise=0.0):
    """How often each row was drawn."""
    rng, counts = random.Random(0), collections.Counter()
    for _ in range(draws):
        row = int((task := curriculum.draw()).key.rpartition("/")[2])
        curriculum.observe(task, [(rng.random() < chance(row)) + noise * rng.random() for _ in range(8)])
        counts[row] += 1
    return counts


def rows(count=20):
    return Tasks([f"row {i}" for i in range(count)])


@pytest.mark.parametrize("noise", [0, 0.05], ids=["binary", "with a small length reward"])
@pytest.mark.parametrize("mixed", [False, True])
def test_solved_and_hopeless_prompts_are_drawn_less_and_none_is_lost(noise, mixed):
    curriculum = DifficultyCurriculum(Mixture({"only": rows()}) if mixed else rows())
    play(curriculum, 60, CHANCES.__getitem__, noise)
    counts = play(curriculum, 600, CHANCES.__getitem__, noise)
    assert counts[18] + counts[19] > 0.6 * 600  # A tenth of the rows.
    assert len(counts) == 20


def test_the_first_epoch_has_every_prompt_and_a_hopeless_one_that_is_learnt_comes_back():
    curriculum = DifficultyCurriculum(rows())
    assert set(play(curriculum, 20, CHANCES.__getitem__).values()) == {1}
    play(curriculum, 100, CHANCES.__getitem__)
    assert curriculum.probability("0") < 0.1
    play(curriculum, 300, lambda row: 0.5 if row == 0 else CHANCES[row])
    assert curriculum.probability("0") > 0.5


def test_where_a_flat_group_says_nothing_about_the_next_all_prompts_are_kept():
    curriculum = DifficultyCurriculum(rows())
    play(curriculum, 600, lambda row: 0.1)
    assert sum(curriculum.probability(str(row)) for row in range(20)) > 0.75 * 20


def test_a_group_that_was_not_scored_changes_nothing():
    curriculum = DifficultyCurriculum(rows())
    curriculum.observe(task := curriculum.draw(), [math.nan, 0.0, math.nan])
    assert curriculum.probability(task.key) == 1


@pytest.mark.parametrize("kind", [Collector, AsyncCollector])
def test_resuming_runs_the_same_tasks_from_a_small_state(kind):
    def make():
        tasks = Tasks(list("abcdefgh"), lambda prompts: [0, prompts[0] == "a"])
        return kind(DifficultyCurriculum(tasks), ScriptedEngine(tiny_policy(), lambda _: "ok"), 2, num_generations=2)

    with make() as whole, make() as resumed:
        for _ in range(7):
            next(whole)
        state = json.loads(json.dumps(whole.state_dict()))
        assert not any("streaks" in position for position in state["undelivered"])
        resumed.load_state_dict(state)
        one, other = (cat([next(collector) for _ in range(8)]) for collector in (whole, resumed))
    assert (one["group"].tolist(), column(one, "prompt")) == (other["group"].tolist(), column(other, "prompt"))
    assert column(one, "prompt").count("a") > len(one) / 3


def test_what_a_curriculum_cannot_choose_among_is_refused():
    with pytest.raises(InputError, match="only one"):
        DifficultyCurriculum(rows(1))
    with pytest.raises(InputError, match="without a curriculum"):
        DifficultyCurriculum(rows()).load_state_dict(rows().state_dict())


def test_one_outlying_reward_does_not_make_all_later_groups_seem_flat():
    curriculum = DifficultyCurriculum(rows())
    curriculum.observe(curriculum.draw(), [0, -100])
    play(curriculum, 500, CHANCES.__getitem__)
    counts = play(curriculum, 300, CHANCES.__getitem__)
    assert counts[18] + counts[19] > 0.5 * 300
