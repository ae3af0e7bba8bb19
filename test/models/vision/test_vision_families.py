"""Each family of vision-language models against plain ``transformers``."""

import pytest
import torch
from tiny import gradient, relative_error
from tiny_vision import (
    FAMILIES,
    noise,
    picture_batch,
    picture_prompts,
    plain_picture_log_probs,
    plain_token_log_probs,
    prompt_of,
    tiny_vision_policy,
)

from rlkit.engines import LocalEngine, Request
from rlkit.models.forward.passes import for_each_pass
from rlkit.models.multimodal import tower_weights

QUICK = ("idefics3", "gemma3")
KINDS = [pytest.param(kind, marks=[] if kind in QUICK else pytest.mark.slow) for kind in [*FAMILIES, "llava_next"]]


def in_passes(policy, batch, weights, token_budget):
    """The log-probs, and the gradient of their weighted sum, as a learner gets them."""
    result = torch.zeros_like(weights)

    def work(rows, part):
        log_prob = policy(part).log_prob
        (log_prob * weights[rows, : log_prob.shape[1]]).sum().backward()
        result[rows, : log_prob.shape[1]] = log_prob.detach()

    policy.zero_grad()
    for_each_pass(work, batch, [policy.backbone], token_budget, learns=torch.ones(len(batch), dtype=torch.bool))
    return result, gradient(policy)


def check_scores(policy, budgets=(10_000, 1)):
    batch = picture_batch(policy)
    weights = torch.randn(batch["tokens", "id"].shape, generator=torch.Generator().manual_seed(0))
    expected = plain_picture_log_probs(policy, batch)
    expected_gradient = gradient(policy, (expected * weights).sum())
    towers = set(tower_weights(policy.model))
    in_tower = torch.cat([torch.full([w.numel()], w in towers) for w in policy.parameters() if w.requires_grad])
    for token_budget in budgets:  # With 1, each group's prompt is a trunk.
        got, got_gradient = in_passes(policy, batch, weights, token_budget)
        torch.testing.assert_close(got, expected.detach(), atol=1e-4, rtol=0)
        for part in [in_tower, ~in_tower][not policy.backbone.tower.is_trained :]:
            assert relative_error(got_gradient[part], expected_gradient[part]) < 1e-4


def check_sampling(policy):
    """Two turns, of which the second brings another picture and finds the first in the prefix cache."""
    engine = LocalEngine(policy)
    prompts = [prompt for prompt in picture_prompts(policy) for _ in range(2)]
    more, added = prompt_of(policy, " And ", noise(3, 32, 16), "?")
    for _ in range(2):
        requests = [Request(ids, 3, seed, continues=True, media=media) for seed, (ids, media) in enumerate(prompts)]
        prompts = []
        for request, answer in list(zip(requests, engine.generate(requests), strict=True))[1::2]:
            if policy.processor.placeholder in answer.ids:  # Plain transformers would look for its picture.
                continue
            ids = [*request.prompt, *answer.ids]
            with torch.no_grad():
                expected = plain_token_log_probs(policy, ids, request.media)[-len(answer.ids) :]
            torch.testing.assert_close(torch.tensor(answer.log_probs), expected, atol=1e-4, rtol=0)
            media = policy.processor.media(ids + more, [medium.data for medium in (*request.media, *added)])
            prompts += [(ids + more, media)] * 2
        assert len(prompts) >= 8


@pytest.mark.parametrize("train_vision", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("kind", KINDS)
def test_log_probs_and_gradients_are_those_of_plain_transformers(kind, train_vision):
    policy = tiny_vision_policy(kind, train_vision)
    assert policy.backbone.fast_pictures
    check_scores(policy)


@pytest.mark.parametrize("kind", KINDS)
def test_the_engine_samples_as_plain_transformers(kind):
    check_sampling(tiny_vision_policy(kind))
