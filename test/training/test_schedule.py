from types import SimpleNamespace

import pytest
from transformers import TrainingArguments

from rlkit import InputError
from rlkit.training import Schedule


@pytest.mark.parametrize("given", [0, 0.001, 0.1, 0.255, 1, 2.5, 20])
def test_the_warm_up_is_as_long_as_in_transformers(given):
    steps = TrainingArguments.get_warmup_steps(SimpleNamespace(warmup_steps=given), 100)
    factors = list(map(Schedule("linear", given, 100), range(100)))
    expected = [(i + 1) / steps if i < steps else (100 - i) / (100 - steps) for i in range(100)]
    assert factors == pytest.approx(expected)


@pytest.mark.parametrize(("given", "words"), [(0.1, "needs max_steps"), (-1, "0 or more"), (float("nan"), "0 or more")])
def test_a_warm_up_without_a_length_is_refused(given, words):
    with pytest.raises(InputError, match=words):
        Schedule(warmup_steps=given)
