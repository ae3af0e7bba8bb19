import functools
import json
import math

import pytest
import torch
from scripted import ScriptedEngine
from tiny import tiny_policy

import rlkit
from rlkit import AsyncCollector, Collector, Evaluator, InputError, LocalEngine, Tasks
from rlkit.data import cat, column, load_batch, save_batch
from rlkit.tasks import Mixture
from rlkit.transforms import token_rewards

SETTINGS = {"num_generations": 2, "max_completion_length": 6, "ignore_eos": True}


def first_token(completion_ids):
    return [float(ids[0]) for ids in completion_ids]


class Again:
    """Gives a task again, as the same object, after its first visit. Its state is its live list."""

    def __init__(self, rewards=first_token):
        self.tasks, self.queue, self.heard = Tasks(list("abcdefgh"), rewards), [], []
        self.by_id = list(self.tasks)

    def draw(self):
        return self.by_id[self.queue.pop(0)] if self.queue else self.by_id[int(self.tasks.draw().key)]

    def observe(self, task, rewards):
        assert task is self.by_id[task.id]
        if all(task.id != number for number, _ in self.heard):
            self.queue.append(task.id)
        self.heard.append([task.id, rewards])

    def state_dict(self):
        return {"tasks": self.tasks.state_dict(), "queue": self.queue, "heard": self.heard}

    def load_state_dict(self, state):
        self.tasks.load_state_dict(state["tasks"])
        self.queue, self.heard = state["queue"], state["heard"]


def in_step(tasks, engine):
    return Collector(tasks, engine, 2, **SETTINGS)


def ahead(tasks, engine):
    return AsyncCollector(tasks, engine, 2, max_staleness=1, **SETTINGS)


def samples(batch):
    return [
        tuple(ids[mask].tolist()) for ids, mask in zip(batch["tokens", "id"], batch["tokens", "sampled"], strict=True)
    ]


@pytest.mark.parametrize("make", [in_step, ahead])
@pytest.mark.parametrize("mixed", [False, True])
def test_a_source_hears_of_each_group_once_and_a_repeated_task_gets_new_ids_and_samples(make, mixed):
    source = Again()
    with make(Mixture({"only": source}) if mixed else source, LocalEngine(tiny_policy())) as collector:
        batch = cat([next(collector) for _ in range(4)])
    prompts = column(batch, "prompt")[::2]
    assert [source.by_id[number].prompt for number, _ in source.heard] == prompts
    assert [rewards for _, rewards in source.heard] == batch["reward"].view(-1, 2).tolist()
    assert len(set(prompts)) < len(batch["group"].unique()) == 8
    assert len(batch["episode"].unique()) == len(set(samples(batch))) == 16


def test_a_source_hears_of_replaced_and_skipped_groups_too():
    heard = []
    tasks = Tasks(["flat", "x " * 99, "good"], lambda prompts: [0, prompts[0] == "good"], shuffle=False)
    tasks.observe = lambda task, rewards: heard.append([None if math.isnan(x) else x for x in rewards])
    engine = ScriptedEngine(tiny_policy(), lambda _: "ok")
    assert column(next(Collector(tasks, engine, 1, refills=1, max_prompt_length=50, **SETTINGS)), "prompt")[0] == "good"
    assert heard == [[0, 0], [None, None], [0, 1]]


@pytest.mark.parametrize("stop", [1, 2, 3])
def test_resuming_is_exact_with_a_source_that_listens(stop):
    policy = tiny_policy()
    whole, resumed = (in_step(Again(), LocalEngine(policy)) for _ in range(2))
    for _ in range(stop):
        next(whole)
    resumed.load_state_dict(json.loads(json.dumps(whole.state_dict())))
    for _ in range(2):
        one, other = next(whole), next(resumed)
        assert (one["episode"].tolist(), samples(one)) == (other["episode"].tolist(), samples(other))
    assert whole.tasks.heard == resumed.tasks.heard


def test_tasks_that_were_under_way_resume_with_their_ids_and_are_heard_of_once():
    policy = tiny_policy()
    with ahead(Again(), LocalEngine(policy)) as collector:
        before = [next(collector) for _ in range(2)]
        state = json.loads(json.dumps(collector.state_dict()))
        later = cat([next(collector) for _ in range(3)])
    resumed = in_step(Again(), LocalEngine(policy))
    resumed.load_state_dict(state)
    batch = next(resumed)
    expected = later[torch.isin(later["group"], batch["group"])]
    assert (column(batch, "prompt"), samples(batch)) == (column(expected, "prompt"), samples(expected))
    assert len(cat([*before, batch, next(resumed)])["group"].unique()) == len(resumed.tasks.heard) == 8


def test_a_task_that_stands_twice_in_an_evaluation_is_sampled_twice():
    tasks = list(Tasks(["a"], first_token)) * 2
    metrics, batch = Evaluator(tasks, LocalEngine(tiny_policy()), **SETTINGS)()
    assert (metrics["prompts"], len(set(samples(batch)))) == (2, 4)


def test_different_rows_under_one_id_are_refused_but_open(tmp_path):
    policy = tiny_policy()
    one, other = (next(in_step(Tasks([text], first_token), LocalEngine(policy))) for text in "ab")
    save_batch(cat([rlkit.GroupAdvantage()(one), rlkit.GroupAdvantage()(other)]), tmp_path / "batch")
    for use in (rlkit.GroupAdvantage(), rlkit.ReplayBuffer(9).extend, rlkit.Learner(rlkit.GRPOLoss(policy)).step):
        with pytest.raises(InputError, match=r"Rows 0 and 4 .* part 0 of episode 0, but differ"):
            use(load_batch(tmp_path / "batch"))


def test_a_group_that_was_drawn_twice_trains_but_is_not_summed():
    policy, buffer = tiny_policy(), rlkit.ReplayBuffer(9)
    buffer.extend(rlkit.GroupAdvantage()(next(in_step(Tasks(["a"], first_token), LocalEngine(policy)))))
    twice = cat([buffer.sample(2), buffer.sample(2)])
    assert rlkit.Learner(rlkit.GRPOLoss(policy)).step(twice)["grad_norm"] > 0
    with pytest.raises(InputError, match="doubled"):
        token_rewards(twice)


@pytest.mark.parametrize("kind", [Collector, functools.partial(AsyncCollector, max_staleness=0)])
def test_only_a_group_whose_first_rewards_differ_gets_all_its_samples(kind):
    def reward(prompts, completion_ids):
        return [0.0] * len(prompts) if prompts[0] == "flat" else first_token(completion_ids)

    def collect(**options):
        tasks = Tasks(["flat", "varied"], reward, shuffle=False)
        with kind(tasks, LocalEngine(tiny_policy()), 2, **SETTINGS | {"num_generations": 5} | options) as collector:
            return rlkit.GroupAdvantage()(next(collector))

    whole, staged = collect(), collect(min_generations=2)
    assert staged["episode"].tolist() == [0, 1, 5, 6, 7, 8, 9]
    same = whole[staged["episode"]]
    assert samples(staged) == samples(same)
    assert staged["tokens", "advantage"].sum(1).tolist() == same["tokens", "advantage"].sum(1).tolist()
    with pytest.raises(InputError, match="min_generations"):
        Evaluator(Tasks(["a"], first_token), LocalEngine(tiny_policy()), min_generations=2, **SETTINGS)
