import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import ragged_batch

from rlkit.data import cat, column, first_rows, from_rows, load_batch, require, save_batch, sum_by, trim, validate
from rlkit.errors import InputError

values = st.recursive(
    st.none() | st.integers(-9, 9) | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)


def row(number, length, **columns):
    return {"tokens": {"id": [number] * length, "sampled": [False] + [True] * (length - 1)}, **columns}


@given(st.lists(st.tuples(st.integers(1, 6), values), min_size=1, max_size=8), st.randoms(use_true_random=False))
def test_strings_and_metadata_stay_with_their_rows(tmp_path_factory, cells, rng):
    rows = [row(i, length, note=note, name=f"row {i}") for i, (length, note) in enumerate(cells)]
    cut = rng.randint(1, len(rows))
    batch = cat([from_rows(part) for part in (rows[:cut], rows[cut:]) if part])
    chosen = rng.choices(range(len(rows)), k=rng.randint(1, 9))
    batch = pickle.loads(pickle.dumps(trim(batch[torch.tensor(chosen)]).clone()))
    path = tmp_path_factory.mktemp("batch") / "batch.safetensors"
    save_batch(batch, path)
    batch = load_batch(path)
    assert batch["tokens", "id"][:, 0].tolist() == chosen
    assert column(batch, "name") == [f"row {i}" for i in chosen]
    assert column(batch, "note") == [cells[i][1] for i in chosen]
    assert batch["tokens", "sampled"].sum(1).tolist() == [cells[i][0] - 1 for i in chosen]
    assert batch["tokens", "id"].shape[1] == max(cells[i][0] for i in chosen)


def test_a_column_that_one_batch_lacks_is_missing_there_and_not_zero():
    joined = cat([from_rows([row(1, 2, rewards={"a": 1.0}, answer="4")]), from_rows([row(2, 3, rewards={"b": 0.0})])])
    assert column(joined, "answer") == ["4", None]
    assert joined["rewards", "a"][0] == 1
    assert math.isnan(joined["rewards", "a"][1])


def test_batches_with_different_token_fields_are_not_joined():
    batch = ragged_batch()
    other = batch.clone().set(("tokens", "advantage"), batch["tokens", "sampled"].float())
    with pytest.raises(InputError, match="advantage"):
        cat([batch, other])


@pytest.mark.parametrize(
    ("key", "place", "value", "fault"),
    [
        (("tokens", "sampled"), (1, 0), True, "first token"),
        (("tokens", "sampled"), (1, 3), True, "padding"),
        ("length", 1, 9, "length"),
        (("tokens", "id"), (1, 1), -100, "negative"),
    ],
)
def test_an_invalid_row_is_named(key, place, value, fault):
    batch = from_rows([row(1, 4), row(2, 2)])
    validate(batch)
    batch[key][place] = value
    with pytest.raises(InputError, match=f"Row 1 .*{fault}"):
        validate(batch)


def test_a_missing_key_names_the_transform_that_writes_it():
    with pytest.raises(InputError, match=r'GRPOLoss needs \("tokens", "advantage"\). Apply GroupAdvantage'):
        require(ragged_batch(), [("tokens", "advantage")], "GRPOLoss")


def test_reductions_follow_ids_and_not_positions():
    batch = from_rows([row(0, 2, episode=episode) for episode in (7, 3, 7, 5, 3)])
    assert first_rows(batch).tolist() == [True, True, False, True, False]
    assert sum_by(torch.tensor([1, 2, 4, 8, 16]), batch["episode"]).tolist() == [5, 18, 5, 8, 18]
