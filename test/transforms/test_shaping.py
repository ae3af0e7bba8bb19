import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from tabular import on_sampled, row
from tensordict.nn import TensorDictSequential
from tiny import ragged_batch

from rlkit import GroupAdvantage, InputError
from rlkit.data import as_column, from_rows, sum_by
from rlkit.rewards import Rubric
from rlkit.transforms import KLPenalty, MaskTruncated, OverlongPenalty, TruncationPenalty, WeightedReward


def test_overlong_penalty_rises_over_the_last_tokens_of_an_episode():
    rows = [row("-" + "s" * length, reward=1, episode=length) for length in (5, 6, 7, 10, 12)]
    rows += [row("-ssss--", reward=1, episode=0, part=part) for part in (0, 1)]
    batch = OverlongPenalty(10, 4)(from_rows(rows))
    assert batch["reward"].tolist() == [1, 1, 0.75, 0, 0, 0.5, 0.5]
    assert batch["tokens", "reward"][5:].nonzero().tolist() == [[1, 4]]


def test_cut_off_episodes_are_penalised_or_masked():
    def batch():
        return from_rows([row("-s", reward=1, stop_reason=reason) for reason in ("stop", "length", "max_turns")])

    assert TruncationPenalty(0.25)(batch())["reward"].tolist() == [1, 0.75, 1]
    assert MaskTruncated()(batch())["masked"].tolist() == [False, True, False]
    assert MaskTruncated()(batch().set("masked", torch.tensor([True, False, False])))["masked"].tolist() == [1, 1, 0]


def test_a_masked_episode_still_counts_in_its_groups_baseline():
    rows = [row("-s", reward=r, stop_reason=reason) for r, reason in ((3, "stop"), (3, "stop"), (0, "length"))]
    batch = GroupAdvantage("none")(MaskTruncated()(from_rows(rows)))
    assert on_sampled(batch, "advantage")[:2] == [1, 1]


@pytest.mark.parametrize(
    "own", [{"engine_log_prob": [-1, -2]}, {"old_log_prob": [-1, -2], "engine_log_prob": [-9, -9]}]
)
def test_each_token_pays_its_own_kl(own):
    batch = KLPenalty(0.1)(from_rows([row("-s-s-", {"ref_log_prob": [-3, -1], **own}, reward=1)]))
    assert on_sampled(batch, "reward") == approx([-0.2, 1.1])
    assert batch["reward"].item() == approx(0.9)


def test_weighted_reward_scales_each_turns_reward_where_it_stands():
    rows = [
        row("-s-s", {"reward": [1, 2 + 4]}, reward=7, rewards={"env": 3, "style": 4}),
        row("-s", {"reward": [1]}, reward=1, rewards={"env": 1, "style": None}),
        row("-s", {"reward": [1]}, reward=None, rewards={"env": 1, "style": None}),
    ]
    batch = WeightedReward({"env": 2, "style": 0.5})(from_rows(rows))
    assert batch["reward"].tolist() == approx([8, 4, math.nan], nan_ok=True)
    assert on_sampled(batch, "reward") == [2, 6, 4, 0]
    with pytest.raises(InputError, match=r"no weight .* style"):
        WeightedReward({"env": 2, "stile": 0.5})(batch)


def test_weighing_afterwards_gives_what_the_rubric_would_have():
    def a(completions):
        return [1, None, 0, 5]

    def b(completions):
        return [None, 2, 2, None]

    def never(completions):
        return [None] * 4

    scores = Rubric([a, b, never], [2, 0.5, 3]).submit(completions=[""] * 4).result()
    parts = [{name: values[i] for name, values in scores.parts.items()} for i in range(4)]
    rows = [row("-s", reward=0, rewards=parts[i], episode=i) for i in range(4)]
    rows += [row("-s", reward=0, rewards=parts[3], episode=3, part=1), row("-s", reward=0, rewards={"a": 9}, group=1)]
    batch = WeightedReward({"a": 2, "b": 0.5, "never": 3})(from_rows(rows))
    assert batch["reward"].tolist() == approx([*scores.total, scores.total[3], 18])


SHAPING = [OverlongPenalty(8, 6), TruncationPenalty(), KLPenalty(0.3), WeightedReward({"a": 2})]


@given(st.integers(0, 100), st.lists(st.sampled_from(SHAPING), min_size=1, max_size=4))
def test_token_rewards_always_add_up_to_the_episodes_reward(seed, transforms):
    torch.manual_seed(seed)
    batch = ragged_batch(seed, groups=2)
    unscored, sampled = batch["episode"] == 4, batch["tokens", "sampled"]
    batch["reward"][unscored] = math.nan
    batch["rewards", "a"] = batch["reward"].clone()
    batch["stop_reason"] = as_column("stop" if episode % 2 else "length" for episode in batch["episode"])
    for name in ("old_log_prob", "ref_log_prob"):
        batch["tokens", name] = -torch.rand(sampled.shape) * sampled
    batch = TensorDictSequential(*transforms, GroupAdvantage())(batch)
    assert torch.equal(batch["reward"].isnan(), unscored)
    assert not batch["tokens", "reward"][~sampled].any()
    torch.testing.assert_close(sum_by(batch["tokens", "reward"].sum(1), batch["episode"]), batch["reward"].nan_to_num())
