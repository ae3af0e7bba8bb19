"""Each family of vision-language models against plain ``transformers``."""

import pytest
import torch
import transformers
from tiny import gradient, relative_error
from tiny_vision import (
    FAMILIES,
    noise,
    picture_batch,
    picture_prompts,
    plain_inputs,
    plain_picture_log_probs,
    plain_token_log_probs,
    prompt_of,
    tiny_vision_model,
    tiny_vision_policy,
)

from rlkit import InputError, Policy, ScalarModel
from rlkit.data import row_media
from rlkit.engines import LocalEngine, Request
from rlkit.models.forward.passes import for_each_pass
from rlkit.models.multimodal import tower_weights

QUICK = ("idefics3", "qwen3_vl", "gemma3")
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


def adding_features(self, input_ids, inputs_embeds, image_hidden_states):
    mask = (input_ids == self.config.image_token_id)[..., None]
    return inputs_embeds + torch.zeros_like(inputs_embeds).masked_scatter(mask, image_hidden_states)


@pytest.fixture
def unusual_policy(monkeypatch):
    """Its features are added to the placeholders' embeddings."""
    monkeypatch.setattr(transformers.Idefics3Model, "inputs_merger", adding_features)
    return tiny_vision_policy(train_vision=True)


def test_a_model_that_takes_pictures_in_another_way_is_right_on_the_plain_path(unusual_policy):
    assert unusual_policy.backbone.fast
    assert not unusual_policy.backbone.fast_pictures
    check_scores(unusual_policy, [60])
    check_sampling(unusual_policy)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_is_also_right_on_the_plain_path(kind, monkeypatch):
    monkeypatch.setattr("rlkit.models.forward.backbone.why_no_tree", lambda *_: "the test says so")
    policy = tiny_vision_policy(kind, train_vision=True)
    check_scores(policy, [60])
    check_sampling(policy)


def test_a_placeholder_that_was_sampled_is_text_on_both_paths():
    policy = tiny_vision_policy()
    ids, media = prompt_of(policy, "See ", noise(0), ".")
    ids += [policy.processor.placeholder, 7]
    batch = picture_batch(policy, prompts=[(ids, media)])
    fast = policy.log_probs(batch)
    answers = [LocalEngine(policy).generate([Request(ids, 3, media=media)])[0]]
    policy.backbone.fast_pictures = False
    answers += LocalEngine(policy).generate([Request(ids, 3, media=media)])
    torch.testing.assert_close(policy.log_probs(batch), fast, atol=1e-4, rtol=0)
    assert answers[0].log_probs == pytest.approx(answers[1].log_probs, abs=1e-4)


def test_a_row_may_end_with_a_picture_and_a_trunk_never_cuts_one():
    policy = tiny_vision_policy("gemma3")
    ids, media = prompt_of(policy, "Some text before ", noise(0))
    batch = picture_batch(policy, size=3, prompts=[(ids[: media[0].stop], media)])
    got, _ = in_passes(policy, batch, torch.ones(batch["tokens", "id"].shape), token_budget=1)
    torch.testing.assert_close(got, plain_picture_log_probs(policy, batch).detach(), atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="cannot end with a picture"):
        LocalEngine(policy).add(Request(ids[: media[0].stop], 1, media=media))


def test_pictures_are_refused_where_they_would_not_be_seen(monkeypatch):
    policy = tiny_vision_policy("gemma3")
    batch = picture_batch(policy, size=1)
    with pytest.raises(InputError, match="no image processor"):
        Policy(policy.model)(batch)
    batch["tokens", "id"][0, row_media(batch)[0][0].start + 1] = 7
    with pytest.raises(InputError, match="another processor"):
        policy(batch)
    # As in PaliGemma, where tokens of type 0 see each other. A sampled token would see itself.
    stock = transformers.Gemma3Model.forward
    monkeypatch.setattr(
        transformers.Gemma3Model,
        "forward",
        lambda self, token_type_ids=None, **given: stock(
            self, token_type_ids=None if token_type_ids is None else torch.ones_like(token_type_ids), **given
        ),
    )
    with pytest.raises(InputError, match="attends to later tokens"):
        Policy(policy.model, policy.processor)(picture_batch(policy, size=1))


@pytest.mark.slow
@pytest.mark.parametrize("train_vision", [False, True])
@pytest.mark.parametrize("kind", FAMILIES)
def test_bfloat16_with_activation_checkpointing_stays_near_float32(kind, train_vision):
    exact, policy = (tiny_vision_policy(kind, train_vision, dtype) for dtype in ("float32", "bfloat16"))
    policy.model.gradient_checkpointing_enable()
    assert policy.backbone.fast_pictures
    batch = picture_batch(policy)
    weights = batch["tokens", "sampled"].float()
    (expected, expected_gradient), (got, got_gradient) = (in_passes(x, batch, weights, 1) for x in (exact, policy))
    assert (got - expected).abs().sum() / weights.sum() < 0.03
    with torch.autocast("cpu", torch.bfloat16):
        usual = gradient(exact, plain_picture_log_probs(exact, batch).sum())
    assert relative_error(got_gradient, expected_gradient) < 4 * relative_error(usual, expected_gradient)
    ids, media = picture_prompts(policy)[2]
    (answer,) = LocalEngine(policy).generate([Request(ids, 4, media=media)])
    expected = plain_token_log_probs(exact, ids + answer.ids, media)[len(ids) - 1 :].tolist()
    assert answer.log_probs == pytest.approx(expected, abs=0.2)


def test_a_critic_sees_the_pictures():
    model, processor = tiny_vision_model("gemma3", auto=transformers.AutoModelForSequenceClassification, num_labels=1)
    critic = ScalarModel(model, processor)
    batch = picture_batch(critic, size=1)
    rows = zip(batch["tokens", "id"], batch["length"], row_media(batch), strict=True)
    expected = [model(**plain_inputs(critic, ids[:length].tolist(), media)).logits[0, 0] for ids, length, media in rows]
    torch.testing.assert_close(critic(batch), torch.stack(expected), atol=1e-4, rtol=0)
