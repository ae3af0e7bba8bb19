import pytest
import torch
from tiny import ragged_batch, relative_error, tiny_policy

import rlkit
from rlkit.errors import InputError
from rlkit.objectives import SFTLoss
from rlkit.training.checkpoints import Checkpoints


def learner(**settings):
    return rlkit.Learner(SFTLoss(tiny_policy(intermediate_size=256)), 1e-3, **settings)


def weights(one):
    return torch.cat([weight.flatten() for weight in one.state_dict()["weights"].values()])


def trained(one, steps):
    for seed in steps:
        one.step(ragged_batch(seed))
    return one


def test_adams_settings_give_the_steps_of_torchs_own_adamw():
    settings = {"betas": (0.5, 0.6), "eps": 1e-3, "weight_decay": 0.1}
    policy = tiny_policy(intermediate_size=256)
    plain = rlkit.Learner(SFTLoss(policy), optimizer=torch.optim.AdamW(policy.parameters(), 1e-3, **settings))
    torch.testing.assert_close(weights(trained(learner(**settings), range(2))), weights(trained(plain, range(2))))


def test_8_bits_move_the_weights_as_32_do_and_resume_to_the_bit(tmp_path):
    pytest.importorskip("bitsandbytes")
    small, again = trained(learner(optim="adamw_8bit"), range(2)), learner(optim="adamw_8bit")
    kinds = {name: state["state1"].dtype for name, state in small.state_dict()["optimizer"].items()}
    assert {kind for name, kind in kinds.items() if "up_proj" in name} == {torch.uint8}
    assert {kind for name, kind in kinds.items() if "embed" in name} == {torch.float32}
    Checkpoints(tmp_path).save(2, small.state_dict())
    again.load_state_dict(Checkpoints(tmp_path).load())
    assert torch.equal(weights(trained(small, [2])), weights(trained(again, [2])))
    full = learner()
    with pytest.raises(InputError, match="--optim adamw_8bit"):
        full.load_state_dict(small.state_dict())
    start = weights(full)
    assert relative_error(weights(small) - start, weights(trained(full, range(3))) - start) < 0.1
