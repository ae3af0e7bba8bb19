"""What each rank does to load a sharded reward model. A process that is started by name must be able to import it."""

import time
from unittest import mock

import pytest
import torch
from tiny import ragged_batch

from rlkit import InputError, Policy, ScalarModel
from rlkit.distributed import ranks
from rlkit.distributed.sharding import is_sharded
from rlkit.models import pretrained


def scalar_model(folder):
    models = []
    for shard in (False, True):
        torch.manual_seed(0)
        models.append(ScalarModel.from_pretrained(folder, dtype="float32", shard=shard))
        assert is_sharded(models[-1].backbone) == shard
    torch.testing.assert_close(*(model(ragged_batch()) for model in models))


def in_turns(folder):
    times = []

    def timed(function):
        def call(*args, **options):
            times.append(time.monotonic())
            time.sleep(0.2)
            return function(*args, **options)

        return mock.patch.object(pretrained, function.__name__, call)

    with timed(pretrained.load_model), timed(pretrained.release_freed_memory):
        Policy.from_pretrained(folder, shard=True)
    (_, freed), (loaded, _) = ranks.gather(times)
    assert freed < loaded
    with pytest.raises(InputError, match="Cannot load"):
        Policy.from_pretrained(folder, shard=True, **({} if ranks.first() else {"use_safetensors": False}))
