"""What each rank does to load a sharded reward model. A process that is started by name must be able to import it."""

import torch
from tiny import ragged_batch

from rlkit import ScalarModel
from rlkit.distributed.sharding import is_sharded


def scalar_model(folder):
    models = []
    for shard in (False, True):
        torch.manual_seed(0)
        models.append(ScalarModel.from_pretrained(folder, dtype="float32", shard=shard))
        assert is_sharded(models[-1].backbone) == shard
    torch.testing.assert_close(*(model(ragged_batch()) for model in models))
