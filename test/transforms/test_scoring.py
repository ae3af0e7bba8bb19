import pytest
import torch
from tiny import plain_scores, ragged_batch, tiny_policy

from rlkit import InputError, ReferenceLogProb


def test_a_policy_is_its_own_reference_only_once_it_is_frozen():
    policy, batch = tiny_policy(), ragged_batch(groups=1)
    with pytest.raises(InputError, match=r"ReferenceLogProb\(Reference\(policy\)\)"):
        ReferenceLogProb(policy)
    got = ReferenceLogProb(policy.requires_grad_(False))(batch)["tokens", "ref_log_prob"]
    torch.testing.assert_close(got, plain_scores(policy.model, batch)[0], atol=1e-4, rtol=0)
