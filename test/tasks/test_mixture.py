import json

import pytest

from rlkit.errors import InputError
from rlkit.tasks.mixture import Mixture
from rlkit.tasks.task import report_rewards
from rlkit.tasks.tasks import Tasks


def mixture(weights=None, seed=0):
    return Mixture({name: Tasks([f"{name}{i}" for i in range(5)]) for name in "abc"}, weights, seed)


def test_tasks_come_by_weight_with_their_name_and_their_own_id_and_seed():
    source = mixture({"c": 0, "b": 1, "a": 3})
    tasks = [source.draw() for _ in range(2000)]
    assert [task.id for task in tasks] == list(range(2000)) and len({task.seed for task in tasks}) == 2000
    assert all(task.prompt[0] == task.name != "c" for task in tasks)
    assert sum(task.name == "a" for task in tasks) == pytest.approx(1500, abs=4 * (2000 * 0.75 * 0.25) ** 0.5)


def test_a_resumed_mixture_goes_on_as_an_unbroken_one():
    first, second = mixture(), mixture()
    for _ in range(23):
        first.draw()
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert [first.draw() for _ in range(30)] == [second.draw() for _ in range(30)]
    with pytest.raises(InputError, match="saved mixture"):
        Mixture({"a": Tasks(["a0"])}).load_state_dict(first.state_dict())


def test_nested_mixtures_keep_both_names():
    assert Mixture({"outer": mixture([0, 1, 0])}).draw().name == "outer/b"


@pytest.mark.parametrize("weights", [[1], [0, 0, 0], [1, -1, 1], [1, float("nan"), 1], {"a": 1}])
def test_bad_weights_are_refused(weights):
    with pytest.raises(InputError, match="weight"):
        mixture(weights)


class Listening(Tasks):
    def __init__(self, rows):
        super().__init__(rows)
        self.given, self.heard = [], []

    def draw(self):
        self.given.append(super().draw())
        return self.given[-1]

    def observe(self, task, rewards):
        self.heard.append((task, rewards))


def test_each_source_hears_of_its_own_tasks_as_it_gave_them():
    inner, outer = Listening(["a", "b"]), Listening(["c", "d"])
    source = Mixture({"x": Mixture({"y": inner, "deaf": Tasks(["e"])}), "z": outer})
    tasks = [source.draw() for _ in range(60)]
    for task in reversed(tasks):
        report_rewards(source, task, (ord(task.prompt), 0.5))
    for part in inner, outer:
        assert part.given and part.heard[::-1] == [(task, [ord(task.prompt), 0.5]) for task in part.given]
    keys = {"a": "x/y/0", "b": "x/y/1", "c": "z/0", "d": "z/1", "e": "x/deaf/0"}
    assert {(task.prompt, task.key) for task in tasks} == {(task.prompt, task.key) for task in source} == keys.items()
    with pytest.raises(InputError, match="not drawn from this mixture"):
        source.observe(inner.given[0], [1.0])
