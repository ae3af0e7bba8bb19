import math
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from tabular import rewarded, row

from rlkit import GroupAdvantage, InputError
from rlkit.data import from_rows
from rlkit.transforms import BatchAdvantage, LeaveOneOutAdvantage, MaskZeroAdvantage, PerRewardAdvantage

BASELINES = [
    GroupAdvantage(),
    GroupAdvantage("batch"),
    GroupAdvantage("none"),
    LeaveOneOutAdvantage(),
    BatchAdvantage(),
]


def advantages(transform, batch):
    return transform(batch)["tokens", "advantage"][:, 1].tolist()


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (GroupAdvantage("none"), [2, -1, -1, -1, 1]),
        (GroupAdvantage(), [x / (3**0.5 + 1e-4) for x in (2, -1, -1)] + [x / (2**0.5 + 1e-4) for x in (-1, 1)]),
        (GroupAdvantage("batch"), [x / (statistics.stdev([3, 0, 0, 4, 6]) + 1e-4) for x in (2, -1, -1, -1, 1)]),
        (LeaveOneOutAdvantage(), [3, -1.5, -1.5, -2, 2]),
    ],
)
def test_baselines_by_hand(transform, expected):
    assert advantages(transform, rewarded([3, 0, 0, 4, 6], [0, 0, 0, 1, 1])) == approx(expected)


@pytest.mark.parametrize("transform", BASELINES)
@pytest.mark.parametrize("missing", [None, math.inf])
def test_an_episode_that_was_not_scored_is_left_out(transform, missing):
    a, none, b = advantages(transform, rewarded([1, missing, 0]))
    assert (none, b) == (0, -a)
    assert [a, b] == advantages(transform, rewarded([1, 0]))
    assert a > 0


@pytest.mark.parametrize("transform", BASELINES)
@pytest.mark.parametrize("rewards", [[0.1] * 8, [1e6 / 3] * 7, [None] * 3, [0.7, None]])
def test_equal_rewards_give_exactly_zero(transform, rewards):
    assert advantages(transform, rewarded(rewards)) == [0] * len(rewards)


@given(st.sampled_from(BASELINES), st.lists(st.integers(0, 5), min_size=6, max_size=6), st.permutations(range(7)))
def test_neither_the_order_of_rows_nor_an_episode_in_two_rows_changes_anything(transform, rewards, order):
    groups = [0, 1, 0, 1, 0, 1]
    expected = advantages(transform, rewarded(rewards, groups))
    rows = [row("-ss", reward=rewards[i], group=groups[i], episode=i) for i in range(1, 6)]
    rows += [row("-s", reward=rewards[0], group=0, episode=0, part=part) for part in (0, 1)]
    batch = from_rows(rows)[torch.tensor(order)]
    assert advantages(transform, batch) == approx([expected[i] for i in batch["episode"]], abs=1e-6)
    assert not batch["tokens", "advantage"][~batch["tokens", "sampled"]].any()


def test_groups_of_one_are_refused():
    with pytest.raises(InputError, match="at least 2"):
        LeaveOneOutAdvantage()(rewarded([1, 0], [0, 1]))


def test_maxrl_divides_by_the_share_that_was_right():
    batch = rewarded([1, 0, 0, 0, math.nan, 1, 1, 0, 0], [0] * 5 + [1] * 2 + [2] * 2)
    assert advantages(GroupAdvantage("mean"), batch) == approx([3, -1, -1, -1, 0, 0, 0, 0, 0], rel=1e-3)
    assert MaskZeroAdvantage()(batch)["masked"].tolist() == [False] * 5 + [True] * 4
    with pytest.raises(InputError, match="0 or more"):
        GroupAdvantage("mean")(rewarded([1, -1]))


def test_gdpo_normalises_each_reward_before_their_sum():
    right, length = [1, 0, 0, 1, 1, 1], [100, 300, 200, 50, math.nan, 50]
    batch = rewarded([0.0] * 6, [0, 0, 0, 1, 1, 1])
    batch["rewards"] = {"right": torch.tensor(right).float(), "length": torch.tensor(length)}
    sums = [2 * (x - 1 / 3) * 3**0.5 + (y - 200) / 100 for x, y in zip(right[:3], length, strict=False)] + [0] * 3
    got = advantages(PerRewardAdvantage({"right": 2}), batch)
    assert got == approx([x / statistics.stdev(sums) for x in sums], abs=1e-3)
    assert got[3:] == [0, 0, 0]
    batch["reward"][1] = math.nan
    assert advantages(PerRewardAdvantage({"right": 2}), batch)[:3] == approx([2**0.5, 0, -(2**0.5)], abs=0.01)
