import datetime
import decimal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import gradient, ragged_batch

from rlkit import GroupAdvantage, GRPOLoss, InputError, Policy, load_batch, save_batch
from rlkit.data import as_column, column
from rlkit.data.storage import load_state, save_state

TIMES = st.dates() | st.datetimes().map(lambda time: time.replace(fold=0))
KEYS = st.text() | st.integers() | st.sampled_from(["tensor", "dict", "batch", "tuple"])
VALUES = st.recursive(
    KEYS | st.none() | st.booleans() | st.floats() | st.binary() | TIMES | st.decimals(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=10,
)


@given(VALUES)
def test_plain_values_come_back_with_their_types(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "values"
    save_state(value, path, "test", 1)
    assert repr(load_state(path, "test", 1)) == repr(value)


@pytest.mark.parametrize("copy", [True, False])
def test_tensors_that_share_memory_come_back(copy, tmp_path):
    whole = torch.randn(4, 6).bfloat16()
    tensors = [whole, whole, whole[1], whole.T, whole[:0], torch.tensor(True)]
    save_state([tensors, np.arange(3, dtype=np.uint32)], tmp_path / "state", "test", 1)
    got, array = load_state(tmp_path / "state", "test", 1, copy=copy)
    torch.testing.assert_close(got, tensors, atol=0, rtol=0)
    assert (array.dtype, array.tolist()) == (np.uint32, [0, 1, 2])


@given(st.lists(st.integers(0, 14), min_size=1, max_size=8))
def test_strings_and_columns_stay_with_their_rows(tmp_path_factory, rows):
    batch, path = ragged_batch(), tmp_path_factory.getbasetemp() / "batch"
    own = [[i, {"day": datetime.date(2020, 1, i + 1), "price": decimal.Decimal(i)}] for i in range(len(batch))]
    save_batch(batch.set("own", as_column(own))[torch.tensor(rows)], path)
    got = load_batch(path)
    assert column(got, "completion") == [f"text {i}" for i in rows]
    assert column(got, "own") == [own[i] for i in rows]
    assert torch.equal(got["tokens", "id"], batch["tokens", "id"][rows])


def test_a_failed_save_leaves_the_earlier_file(tmp_path):
    save_state(1, tmp_path / "state", "test", 1)
    with pytest.raises(InputError, match="Cannot save a function"):
        save_state([lambda: 1], tmp_path / "state", "test", 1)
    assert load_state(tmp_path / "state", "test", 1) == 1


def test_other_files_are_refused_by_name(tmp_path):
    save_state(1, tmp_path / "newer", "batch", 99)
    save_state(1, tmp_path / "other", "checkpoint", 1)
    safetensors.torch.save_file({"x": torch.ones(1)}, tmp_path / "model")
    torch.save(ragged_batch(), tmp_path / "pickle")
    save_batch(ragged_batch(), tmp_path / "cut")
    (tmp_path / "cut").write_bytes((tmp_path / "cut").read_bytes()[:-5])
    for path in tmp_path.iterdir():
        cause = {"newer": "Upgrade rlkit", "cut": "damaged"}.get(path.name, "not an rlkit batch")
        with pytest.raises(InputError, match=f"{path} .*{cause}"):
            load_batch(path)


@pytest.mark.slow
def test_a_saved_batch_gives_the_same_gradient_in_another_process(model_folder, tmp_path):
    batch = GroupAdvantage()(ragged_batch())
    save_batch(batch, tmp_path / "batch")
    code = (
        "import rlkit, sys, torch\n"
        "policy = rlkit.Policy.from_pretrained(sys.argv[1], device='cpu', dtype='float32')\n"
        "rlkit.GRPOLoss(policy)(rlkit.load_batch('batch'))['loss_objective'].backward()\n"
        "torch.save(torch.cat([weight.grad.flatten() for weight in policy.parameters()]), 'gradient')\n"
    )
    subprocess.run([sys.executable, "-c", code, model_folder], cwd=tmp_path, check=True)
    policy = Policy.from_pretrained(model_folder, device="cpu", dtype="float32")
    expected = gradient(policy, GRPOLoss(policy)(batch)["loss_objective"])
    torch.testing.assert_close(torch.load(tmp_path / "gradient"), expected)
