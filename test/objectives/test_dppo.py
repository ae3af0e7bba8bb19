import math

import pytest
import torch
from tabular import Given, row, total

from rlkit.data import from_rows
from rlkit.objectives import DPPOLoss, GroupMean

# The engine's probability, the policy's, and the advantage.
TOKENS = [
    (1e-4, 1e-3, 1),
    (0.5, 0.8, 1),
    (0.5, 0.8, -1),
    (0.9, 0.6, -2),
    (0.9, 0.6, 2),
    (0.99, 0.89, -1),
    (1e-4, 0.01, 1),
]


@pytest.mark.parametrize(
    ("divergence", "weights"), [("tv", [10, 0, 1.6, 0, 2 / 3, 89 / 99, 20]), ("kl", [10, 0, 1.6, 0, 2 / 3, 0, 20])]
)
def test_dppo_stops_tokens_by_their_probability_under_the_engine_and_not_by_their_ratio(divergence, weights):
    engine, current, advantage = zip(*TOKENS, strict=True)
    fields = {"engine_log_prob": map(math.log, engine), "current": map(math.log, current), "advantage": advantage}
    batch = from_rows([row("-" + "s" * 7, fields | {"old_log_prob": [-3.0] * 7})])
    policy = Given(batch["tokens", "current"])
    output = DPPOLoss(policy, divergence=divergence)(batch)
    total(output).backward()
    expected = [-a * w / 7 for a, w in zip(advantage, weights, strict=True)]
    assert policy.log_prob.grad[0, 1:].tolist() == pytest.approx(expected, rel=1e-5)
    assert output["metrics"]["clip_ratio/region_mean"].tolist() == [w == 0 for w in weights]


def test_a_group_mean_gives_each_prompt_the_same_weight():
    rows = [("-ss", 0, False), ("-ssss", 0, False), ("-s", 1, False), ("-sss", 1, True), ("-s", 2, True)]
    batch = from_rows([row(mask, group=group) for mask, group, _ in rows])
    counted = torch.tensor([not masked for *_, masked in rows])
    assert GroupMean()(batch, counted).tolist() == pytest.approx([1 / 12, 1 / 12, 1 / 2, 0, 0])
