import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from tabular import on_sampled, row
from tiny import ragged_batch
from torchrl.objectives.value.functional import generalized_advantage_estimate

from rlkit import GAE, InputError
from rlkit.data import from_rows
from rlkit.transforms import BatchAdvantage


def test_gae_steps_over_tool_output_and_into_the_next_row():
    first = row("-s--s", {"value": [0.5, 0.2], "reward": [1, 0]}, episode=0, part=0, reward=3)
    second = row("---s-", {"value": [1.0], "reward": [2]}, episode=0, part=1, reward=3)
    batch = GAE(gamma=0.9, lam=0.5, whiten=False)(from_rows([second, first]))
    errors = [1 + 0.9 * 0.2 - 0.5, 0.9 * 1.0 - 0.2, 2 - 1.0]
    expected = [errors[2], errors[0] + 0.45 * errors[1] + 0.45**2 * errors[2], errors[1] + 0.45 * errors[2]]
    assert on_sampled(batch, "advantage") == approx(expected)
    assert on_sampled(batch, "value_target") == approx([expected[0] + 1.0, expected[1] + 0.5, expected[2] + 0.2])


@given(st.integers(0, 100), st.sampled_from([0.5, 1.0]), st.sampled_from([0.0, 0.9, 1.0]))
def test_gae_equals_torchrl_on_each_episode(seed, gamma, lam):
    torch.manual_seed(seed)
    batch = ragged_batch(seed, groups=1)
    batch["tokens", "value"] = torch.randn(batch["tokens", "id"].shape) * batch["tokens", "sampled"]
    batch = GAE(gamma, lam, whiten=False)(batch[torch.randperm(len(batch))])
    for episode in batch["episode"].unique():
        rows = batch[batch["episode"] == episode]
        rows = rows[rows["part"].argsort()]
        value = torch.tensor(on_sampled(rows, "value"))[:, None]
        done = (torch.arange(len(value)) == len(value) - 1)[:, None]
        expected = generalized_advantage_estimate(gamma, lam, value, value.roll(-1), done * rows["reward"][0], done)
        for name, values in zip(("advantage", "value_target"), expected, strict=True):
            assert on_sampled(rows, name) == approx(values[:, 0].tolist(), abs=1e-5)


def test_whitening_leaves_out_what_is_masked_or_was_not_scored():
    rewards = [1, 3, None, 50]
    batch = from_rows([row("-s", {"value": [0.5]}, reward=reward) for reward in rewards])
    batch = GAE()(batch.set("masked", torch.tensor([False, False, False, True])))
    assert on_sampled(batch, "advantage") == approx([-(0.5**0.5), 0.5**0.5, 0, 0], abs=1e-4)
    assert on_sampled(batch, "value_target")[:2] == [1, 3]
    assert batch["masked"].tolist() == [False, False, True, True]


def test_batch_advantage_normalises_each_tokens_return():
    rows = [row("-ss-s", {"reward": [0, 1, 2]}, reward=3, group=0), row("-s", {"reward": [1]}, reward=1, group=1)]
    returns = [3, 3, 2, 1]
    expected = [(x - statistics.mean(returns)) / (statistics.stdev(returns) + 1e-4) for x in returns]
    assert on_sampled(BatchAdvantage()(from_rows(rows)), "advantage") == approx(expected)


def test_gae_names_what_it_lacks():
    with pytest.raises(InputError, match="CriticValue"):
        GAE()(ragged_batch())
    with pytest.raises(InputError, match="lam must be from 0 to 1"):
        GAE(lam=95)
