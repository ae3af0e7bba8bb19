"""How often the vision tower runs, and which of its weights are trained."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from tiny import gradient, relative_error
from tiny_vision import (
    picture_batch,
    picture_prompts,
    plain_picture_log_probs,
    plain_token_log_probs,
    save_tiny_vision_model,
    tiny_vision_policy,
    tower_runs,
)

from rlkit import GroupAdvantage, GRPOLoss, InputError, Learner, LoRA, Policy, Reference, ReferenceLogProb, SFTLoss
from rlkit.data import row_media
from rlkit.engines import LocalEngine, Request
from rlkit.models.multimodal import tower_weights

PICTURES = 3


def sample(engine, policy):
    requests = [Request(ids, 2, seed, media=media) for ids, media in picture_prompts(policy) for seed in range(2)]
    return list(zip(requests, engine.generate(requests), strict=True))


def engine_gap(engine, policy, model=None):
    request, answer = sample(engine, policy)[4]
    expected = plain_token_log_probs(policy, [*request.prompt, *answer.ids], request.media, model)[-len(answer.ids) :]
    return (expected - torch.tensor(answer.log_probs)).abs().max()


@pytest.mark.parametrize(
    ("train_vision", "expected"), [(False, [PICTURES, 0, 0, 0, 0, 0]), (True, [PICTURES] * 4 + [0, PICTURES])]
)
def test_the_tower_sees_a_picture_once_or_if_trained_once_for_each_use(train_vision, expected):
    policy = tiny_vision_policy("llava", train_vision)
    engine, score = LocalEngine(policy), ReferenceLogProb(Reference(policy))
    learner, runs, counts = Learner(GRPOLoss(policy, beta=0.1), 1e-3, token_budget=1), tower_runs(policy), []
    batch = GroupAdvantage()(picture_batch(policy))
    for work in [lambda: sample(engine, policy), lambda: score(batch), lambda: learner.step(batch)] * 2:
        work()
        counts.append(len(runs) - sum(counts))
    assert counts == expected


def test_rows_without_a_gradient_use_the_features_of_those_with_one():
    policy = tiny_vision_policy("llava", train_vision=True)
    batch, runs = picture_batch(policy), tower_runs(policy)
    batch["reward"][4:] = 1.0
    Learner(GRPOLoss(policy), token_budget=1).step(GroupAdvantage()(batch))
    assert len(runs) == PICTURES


def test_an_objective_that_differentiates_by_itself_reaches_the_tower():
    class Looking(SFTLoss):
        def forward(self, batch):
            output = super().forward(batch)
            seen.append(gradient(policy, self.model(batch).log_prob.sum()))
            return output

    policy, seen = tiny_vision_policy("llava", train_vision=True), []
    batch = picture_batch(policy)
    expected = gradient(policy, plain_picture_log_probs(policy, batch).sum())
    Learner(Looking(policy)).step(batch)
    assert relative_error(sum(seen), expected) < 1e-4


def test_the_cache_is_bounded_shared_by_threads_and_follows_the_weights():
    policy = tiny_vision_policy("llava")
    tower, runs, batch = policy.backbone.tower, tower_runs(policy), picture_batch(policy, size=1)
    (a,), (b,), (_, c), *_ = row_media(batch)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(tower.encode, [[a, b, c]] * 4))
    assert len(runs) == PICTURES
    tower.cache_bytes = 2 * tower.encode([a])[a.digest].nbytes
    runs.clear()
    for medium in (a, b, a, c, a, b):
        tower.encode([medium])
    assert len(runs) == 4
    policy.load_state_dict({name: 0.5 * weight for name, weight in policy.state_dict().items()})
    for model in (policy, copy.deepcopy(policy)):
        torch.testing.assert_close(model.log_probs(batch), plain_picture_log_probs(policy, batch), atol=1e-4, rtol=0)


def test_an_engine_and_a_reference_keep_the_tower_that_they_were_given():
    policy = tiny_vision_policy("llava", train_vision=True)
    engine, reference, before = LocalEngine(policy), Reference(policy), copy.deepcopy(policy.model)
    engine.follows, batch = False, picture_batch(policy)
    engine.sync()
    Learner(SFTLoss(policy), 1e-2).step(batch)
    assert engine_gap(engine, policy, before) < 1e-4
    expected = plain_picture_log_probs(policy, batch, before).detach()
    torch.testing.assert_close(reference.log_probs(batch), expected, atol=1e-4, rtol=0)
    engine.sync()
    assert engine_gap(engine, policy) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("train_vision", [False, True])
@pytest.mark.parametrize("method", ["full", "lora", "qlora"])
@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl", "gemma4", "mistral3"])
def test_training_exporting_and_resuming(tmp_path, kind, method, train_vision):
    if method == "qlora":
        pytest.importorskip("bitsandbytes")
    options = {"dtype": "float32", "train_vision": train_vision}
    how = {"lora": None if method == "full" else LoRA(4), "load_in_4bit": method == "qlora"}
    start = save_tiny_vision_model(tmp_path / "start", kind)
    policy, resumed = (Policy.from_pretrained(start, **options, **how) for _ in range(2))
    batch, learner = picture_batch(policy), Learner(SFTLoss(policy), 1e-2)
    assert policy.backbone.fast_pictures
    (medium,) = row_media(batch)[0]
    before = policy.backbone.tower.encode([medium])[medium.digest].values
    learner.step(batch)
    assert torch.equal(policy.backbone.tower.encode([medium])[medium.digest].values, before) != train_vision

    other = Learner(SFTLoss(resumed), 1e-2)
    other.load_state_dict(copy.deepcopy(learner.state_dict()))
    assert other.step(batch) == learner.step(batch)
    expected = policy.log_probs(batch)
    assert torch.equal(resumed.log_probs(batch), expected)

    policy.save_pretrained(tmp_path / "merged", merge=True)
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(plain_picture_log_probs(policy, batch, model), expected, atol=1e-4, rtol=0)
    assert engine_gap(LocalEngine(policy), policy, model) < 1e-4
    if method == "full":
        return
    policy.save_pretrained(tmp_path / "adapter")
    again = Policy.from_pretrained(tmp_path / "adapter", dtype="float32")
    torch.testing.assert_close(again.log_probs(batch), expected, atol=1e-4, rtol=0)
    assert not any(weight.requires_grad for weight in tower_weights(again.causal_lm))
    if train_vision:
        assert Policy.from_pretrained(tmp_path / "adapter", **options).backbone.tower.is_trained
    else:
        with pytest.raises(InputError, match="nothing to train"):
            Policy.from_pretrained(tmp_path / "adapter", train_vision=True)


@pytest.mark.slow
def test_on_ranks_of_which_one_has_no_picture(tmp_path):
    from launch import run_ranks
    from picture_ranks import pictures

    run_ranks(2, pictures, log=tmp_path / "log")
