from types import SimpleNamespace

import pytest
import torch
from transformers import TrainingArguments
from transformers.optimization import get_cosine_with_min_lr_schedule_with_warmup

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


def test_a_decay_ends_at_its_least_rate_as_in_transformers():
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    [theirs] = get_cosine_with_min_lr_schedule_with_warmup(optimizer, 0, 10, min_lr_rate=0.1).lr_lambdas
    assert list(map(Schedule("cosine", 0, 10, 0.1), range(11))) == pytest.approx(list(map(theirs, range(11))))
