"""What each rank does in ``models/vision/test_tower.py``."""

import copy

import pytest
import torch
from rank_checks import stepped_gradient
from tiny import gradient, relative_error
from tiny_vision import (
    picture_batch,
    picture_prompts,
    plain_picture_log_probs,
    plain_token_log_probs,
    tiny_vision_policy,
    tower_runs,
)

from rlkit import GroupAdvantage, GRPOLoss, InputError, Learner, Reference
from rlkit.distributed import ranks, sharding
from rlkit.engines import LocalEngine, Request


def pictures():
    """Of two ranks, one gets the group with two pictures, and the other a group with none."""
    for kind, train_vision in (("llava", False), ("llava", True), ("qwen3_vl", True)):
        policy = tiny_vision_policy(kind, train_vision)
        plain, prompts = copy.deepcopy(policy.model), picture_prompts(policy)
        batch = GroupAdvantage()(picture_batch(policy, size=3, prompts=[prompts[2], prompts[5]]))
        learner = Learner(GRPOLoss(policy), 1e-2, max_grad_norm=None, token_budget=1)
        reference, start = Reference(policy), plain_picture_log_probs(policy, batch, plain)
        weight = learner.objective.weigh(batch)["loss_weight"][:, None] * batch["tokens", "advantage"]
        runs = tower_runs(policy)
        assert relative_error(stepped_gradient(learner, batch)[0], gradient(plain, -(start * weight).sum())) < 1e-4
        assert kind != "llava" or sorted(ranks.gather(len(runs))) == [0, 2]
        torch.testing.assert_close(reference.log_probs(batch), start.detach(), atol=1e-4, rtol=0)

        plain.load_state_dict({name: sharding.whole(w) for name, w in policy.model.state_dict().items()})
        ids, media = prompts[2]
        (drawn,) = LocalEngine(policy).generate([Request(ids, 3, media=media)])
        expected = plain_token_log_probs(policy, ids + drawn.ids, media, plain)[len(ids) - 1 :]
        assert drawn.log_probs == pytest.approx(expected.tolist(), abs=1e-4)

    policy.backbone.fast_pictures = False
    with pytest.raises(InputError, match="single rank"):
        learner.step(batch)
