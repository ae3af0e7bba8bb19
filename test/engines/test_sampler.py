import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rlkit.engines import Request, Sampling
from rlkit.engines.engine import Stream
from rlkit.engines.local.sampler import draw, settings_of


@pytest.mark.parametrize("spread", [0.3, 4.0])
@pytest.mark.parametrize(("top_p", "top_k"), [(1, 0), (0.8, 0), (1, 7), (0.6, 40), (0.9, 1500), (1e-6, 0), (1, 9999)])
def test_tokens_and_log_probs_are_those_of_the_cut_distribution(top_p, top_k, spread, device):
    logits = spread * torch.randn(1, 3001, generator=torch.Generator().manual_seed(0))
    expected = logits.double() / 0.7
    expected = TopKLogitsWarper(top_k)(None, expected) if top_k else expected
    expected = TopPLogitsWarper(top_p)(None, expected).log_softmax(1)[0]
    # Half of the rows have no cut, and must not feel their neighbours'.
    kinds = [Sampling(0.7, top_p, top_k), Sampling(0.7)]
    settings, cut = settings_of([Stream(Request([0], 1, i, kinds[i % 2])) for i in range(200)], 1)
    token, log_prob, _ = (x.cpu() for x in draw(logits.repeat(200, 1).to(device), settings.to(device), cut))
    for rows, log_probs in ((slice(0, None, 2), expected), (slice(1, None, 2), (logits[0] / 0.7).log_softmax(0))):
        torch.testing.assert_close(log_prob[rows], log_probs[token[rows]].float(), atol=1e-3, rtol=0)
        quantiles = torch.searchsorted(log_probs.double().exp().cumsum(0), settings[3, rows].contiguous(), right=True)
        assert (token[rows] == quantiles).float().mean() > 0.95


def test_temperature_zero_takes_the_first_of_the_likeliest():
    settings, cut = settings_of([Stream(Request([0], 1, i, Sampling(0))) for i in range(20)], 1)
    assert draw(torch.tensor([[1.0, 3.0, 3.0, 2.0]]).repeat(20, 1), settings, cut)[0].tolist() == [1] * 20
