import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import torchrl.data
from hypothesis import given
from hypothesis import strategies as st
from tiny import ragged_batch

from rlkit import GroupAdvantage, InputError, ReplayBuffer
from rlkit.data import cat, column, from_rows, validate
from rlkit.data.batch import leaves
from rlkit.data.storage import save_state


def group(number, versions=(0, 0), **columns):
    """Two episodes, of which the first has two rows."""
    rows = []
    for i, (episode, version) in enumerate(zip((0, 0, 1), (versions[0], *versions), strict=True)):
        size = 1 + (number + i) % 5
        tokens = {"id": [1] + [number] * size, "sampled": [False] + [True] * size}
        tokens["policy_version"] = [0] + [version] * size
        ids = {"group": number, "episode": 2 * number + episode, "part": i % 2}
        rows.append({"tokens": tokens, **ids, "completion": f"{number}/{i}", **columns})
    return from_rows(rows)


def groups(batch):
    return sorted(set(column(batch, "group")))


def plain(batch):
    return {key: (leaf.tolist(), getattr(leaf, "dtype", None)) for key, leaf in leaves(batch).items()}


def test_a_batch_comes_back_with_every_key_and_type(device):
    batch = GroupAdvantage()(ragged_batch())
    batch["masked"], batch["rewards", "own"] = batch["reward"] > 0.5, batch["reward"] * 2
    batch["tokens", "top"] = batch["tokens", "sampled"][..., None] * torch.rand(3, dtype=torch.bfloat16)
    buffer = ReplayBuffer(10)
    assert buffer.extend(batch.to(device)).tolist() == [0, 1, 2]
    assert isinstance(buffer, torchrl.data.ReplayBuffer)
    assert plain(buffer.sample(10)) == plain(batch)


def test_neither_the_source_nor_a_sample_can_change_the_store():
    buffer, batch = ReplayBuffer(4), group(3, turns=[{"content": "a"}])
    expected = plain(group(3, turns=[{"content": "a"}]))
    buffer.extend(batch)
    for outside in (batch, buffer.sample(1)):
        outside["tokens", "id"].zero_()
        outside["reward"].zero_()
        column(outside, "turns")[0][0]["content"] = "changed"
    assert str(plain(buffer.sample(1))) == str(expected)


@given(st.lists(st.integers(-1, 4), max_size=25), st.integers(1, 5), st.integers(1, 3), st.integers(0, 2))
def test_the_buffer_holds_what_a_plain_list_would(actions, capacity, max_uses, max_staleness):
    policy, held = SimpleNamespace(version=2), {}
    buffer = ReplayBuffer(capacity, max_uses=max_uses, max_staleness=max_staleness, policy=policy)
    for number, action in enumerate(actions):
        if action < 0:
            policy.version += 1
        elif action < 2:
            buffer.extend(group(number, (policy.version, policy.version - action)))
            held[number] = [policy.version - action, 0]
        elif held:
            batch = buffer.sample(action - 1)
            validate(batch)
            assert len(groups(batch)) == min(action - 1, len(held))
            assert column(batch, "completion") == [f"{g}/{i}" for g in groups(batch) for i in range(3)]
            assert batch["tokens", "id"][:, 1].tolist() == column(batch, "group")
            for drawn in groups(batch):
                held[drawn][1] += 1
        live = [(g, x) for g, x in held.items() if policy.version - x[0] <= max_staleness and x[1] < max_uses]
        held = dict(live[-capacity:])
        assert len(buffer) == len(held)


def test_rows_that_stand_apart_in_a_batch_come_back_with_their_group():
    batch = cat([group(number) for number in (1, 3, 4)])
    buffer = ReplayBuffer(3)
    buffer.extend(batch[torch.tensor([0, 3, 6, 1, 4, 7, 2, 5, 8])])
    assert str(plain(buffer.sample(3))) == str(plain(batch))


def test_an_episode_is_never_split():
    buffer = ReplayBuffer(3, unit="episode")
    for number in range(2):
        buffer.extend(group(number))
    assert {tuple(column(buffer.sample(1), "completion")) for _ in range(40)} == {("0/2",), ("1/0", "1/1"), ("1/2",)}


@pytest.mark.parametrize(("alpha", "expected"), [(1, [1 / 14, 4 / 14, 9 / 14]), (0.5, [1 / 6, 2 / 6, 3 / 6])])
def test_draws_follow_the_priorities(alpha, expected):
    buffer = ReplayBuffer(4, alpha=alpha)
    for number, priority in enumerate([1, 4, 100, 0]):
        buffer.extend(group(number, priority=priority))
    buffer.update_priority([2, 2, 77], [9, 3, 5])
    counts = Counter(int(buffer.sample(1, return_info=True)[1]["index"]) for _ in range(600))
    assert counts[3] == 0
    assert sum((counts[i] - 600 * p) ** 2 / (600 * p) for i, p in enumerate(expected)) < 13.8  # chi-square, p = 0.001


def test_columns_that_only_some_batches_have_stay_with_their_rows():
    buffer = ReplayBuffer(4)
    for number, columns in enumerate([{"answer": "007"}, {}, {"answer": "NA"}]):
        buffer.extend(group(number, **columns))
    batch = buffer.sample(3)
    assert set(zip(column(batch, "group"), column(batch, "answer"), strict=True)) == {(0, "007"), (1, None), (2, "NA")}


def test_a_loaded_buffer_goes_on_as_the_saved_one_although_versions_start_again(tmp_path):
    def make(version, seed):
        return ReplayBuffer(8, max_uses=3, max_staleness=2, policy=SimpleNamespace(version=version), seed=seed)

    def future(buffer):
        drawn = []
        while len(buffer):
            drawn.append(column(buffer.sample(2), "completion"))
            buffer.policy.version += len(drawn) % 2
        return drawn

    saved, loaded, reseeded = make(50, 0), make(1, 1), make(50, 1)
    for buffer in (saved, reseeded):
        for number in range(8):
            buffer.extend(group(number, (50, 50 - number % 3), priority=1 + number))
        buffer.sample(5)
    saved.save(tmp_path / "buffer.safetensors")
    loaded.load(tmp_path / "buffer.safetensors")
    assert future(loaded) == future(saved) != future(reseeded)
    saved.save(tmp_path / "empty.safetensors")
    loaded.extend(group(99, (9, 9)))
    loaded.load(tmp_path / "empty.safetensors")
    assert len(loaded) == 0


def test_misuse_is_refused_and_loses_nothing(tmp_path):
    buffer = ReplayBuffer(4)
    buffer.extend(group(0))
    buffer.extend(group(1))
    save_state({}, tmp_path / "newer", "replay buffer", 99)
    for message, misuse in {
        "already holds group 0": lambda: buffer.extend(group(0)),
        "same transforms": lambda: buffer.extend(GroupAdvantage()(group(2))),
        "priority must be finite": lambda: buffer.update_priority([0], [float("nan")]),
        "batch_size": buffer.sample,
        "Upgrade": lambda: buffer.load(tmp_path / "newer"),
        "is empty": lambda: ReplayBuffer(1).sample(1),
        "Pass both": lambda: ReplayBuffer(1, max_staleness=1),
        "capacity of 2": lambda: ReplayBuffer(1).load_state_dict(buffer.state_dict()),
    }.items():
        with pytest.raises(InputError, match=message):
            misuse()
    assert groups(buffer.sample(4)) == [0, 1]


@pytest.mark.slow
def test_importing_the_batch_does_not_import_torchrl():
    subprocess.run([sys.executable, "-c", "import sys, rlkit.data; assert 'torchrl' not in sys.modules"], check=True)
