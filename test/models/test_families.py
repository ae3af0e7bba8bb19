"""Today's model families get all of the fast path. The oracle is the same weights in plain ``transformers``."""

import copy
import itertools
import random

import pytest
import torch
from engines.test_local import WARM, count_inputs, gap, perturb, requests, worst_gap
from models.forward.test_routing import EXPERTS, sampled
from shrunken import shrunken_model
from tiny import VOCABULARY, gradient, plain_scores, ragged_batch, relative_error, tiny_tokenizer

import rlkit
from rlkit import LocalEngine, LoRA, Policy
from rlkit.data import from_rows
from rlkit.engines import Request

FAMILIES = [
    "qwen3_moe",
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "qwen3_next",
    "qwen4_text",
    "qwen4_exp_text",
    "nemotron_h",
    "granitemoehybrid",
    "falcon_h1",
    "olmo_hybrid",
    "lfm2",
    "lfm3",
    "gpt_oss",
    "gemma4_text",
    "llama4_text",
    "deepseek_v3",
    "deepseek_v32",
    "glm_moe_dsa",
    "deepseek_v4",
]
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("kind", FAMILIES)]


def assert_scores_as_plain(policy):
    batch = ragged_batch(groups=2, size=3)
    got, expected = policy(batch).log_prob, plain_scores(policy.model.eval(), batch)[0]
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    assert relative_error(gradient(policy, got.sum()), gradient(policy, expected.sum())) < 1e-4


def test_it_takes_the_fast_path_and_scores_as_plain_transformers(kind):
    policy = Policy(shrunken_model(kind))
    assert policy.backbone.fast and policy.backbone.takes_trunks and LocalEngine(policy).snapshot.fast
    assert_scores_as_plain(policy)


def test_samples_are_right_after_an_update_and_whichever_rows_run_together(kind):
    policy, asked = Policy(shrunken_model(kind)), requests(continues=True)[::2]
    engine = LocalEngine(policy)
    assert worst_gap(engine, asked) < 1e-4
    perturb(policy)
    engine.rest()
    together = engine.generate(asked)
    assert max(gap(policy.model, *pair) for pair in zip(asked, together, strict=True)) < 1e-4

    narrow, dropped, done = LocalEngine(policy, max_rows=3), Request([4, 5], 20, 0, WARM), {}
    for request in [dropped, *asked]:
        narrow.add(request)
    done.update(narrow.step())
    narrow.abort(dropped)
    while len(done) < len(asked):
        done.update(narrow.step())
    assert [done[request].ids for request in asked] == [generation.ids for generation in together]


def test_a_later_turn_reads_only_what_is_new(kind):
    engine, rng = LocalEngine(Policy(shrunken_model(kind))), random.Random(0)
    read, prompts = count_inputs(engine), [rng.choices(range(VOCABULARY), k=40)] * 3
    for turn in range(3):
        read.clear()
        asked = [Request(prompt, 4 + i, 10 * turn + i, WARM, continues=True) for i, prompt in enumerate(prompts)]
        drawn = engine.generate(asked)
        assert max(gap(engine.policy.model, *pair) for pair in zip(asked, drawn, strict=True)) < 1e-4
        assert sum(read) < (40 if turn else 80)
        prompts = [[*p, *g.ids, *rng.choices(range(VOCABULARY), k=3)] for p, g in zip(prompts, drawn, strict=True)]


def test_lora(kind):
    pytest.importorskip("peft")
    policy = Policy(LoRA(2).add_to(shrunken_model(kind)))
    perturb(policy)
    assert policy.backbone.fast
    assert_scores_as_plain(policy)
    assert worst_gap(LocalEngine(policy), requests()[::3]) < 1e-4


@pytest.mark.parametrize("recomputes", [False, True], ids=["kept", "checkpointed"])
def test_the_gradient_does_not_depend_on_the_token_budget(kind, recomputes):
    model, rng = shrunken_model(kind), random.Random(0)
    system, rows = rng.choices(range(VOCABULARY), k=21), []
    for group in range(2):
        prompt = system + rng.choices(range(VOCABULARY), k=3 + group)
        for size in (2, 5, 9):
            ids = prompt + rng.choices(range(VOCABULARY), k=size)
            tokens = {"id": ids, "sampled": [False] * len(prompt) + [True] * size}
            rows.append({"tokens": tokens, "group": group, "reward": rng.random()})
    batch = rlkit.GroupAdvantage()(from_rows(rows))
    loss = -(plain_scores(model, batch)[0] * batch["tokens", "advantage"]).sum() / batch["tokens", "sampled"].sum()
    expected = gradient(model, loss)
    if recomputes:
        model.gradient_checkpointing_enable()
    for budget in (1, 45, 10_000):
        policy = Policy(copy.deepcopy(model))
        optimizer, seen = torch.optim.SGD(policy.parameters(), 0.0), []
        optimizer.register_step_pre_hook(lambda *_, policy=policy, seen=seen: seen.append(gradient(policy)))
        rlkit.Learner(rlkit.GRPOLoss(policy), optimizer=optimizer, token_budget=budget, max_grad_norm=1e9).step(batch)
        assert relative_error(seen[0], expected) < 1e-4


def test_bfloat16_is_as_close_to_float32_as_in_plain_transformers(kind):
    """By the median over many prompts: rounding alone can send a token to another expert, or to another key."""
    # With heads of 8 numbers, the delta rule can put out almost 0, and the norm after it magnifies any rounding.
    settings = {"rms_norm_eps": 1e-2} if kind.startswith(("qwen3_5", "qwen3_next", "qwen4")) else {}
    # Rounding changes which 4 keys a tiny indexer picks for most tokens, which would hide all else.
    settings |= {"index_topk": 64} if kind in ("deepseek_v32", "glm_moe_dsa") else {}
    model, rng = shrunken_model(kind, **settings), random.Random(0)
    policy, prompts = Policy(model, dtype="bfloat16"), [rng.choices(range(VOCABULARY), k=5) for _ in range(20)]
    asked = [Request(prompt, 10, seed, WARM) for seed, prompt in enumerate(prompts + prompts[:4])]
    batch = sampled(LocalEngine(policy), asked).exclude(EXPERTS)
    got, expected = policy(batch).log_prob, plain_scores(model, batch)[0]
    with torch.no_grad():
        usual = plain_scores(copy.deepcopy(model).bfloat16(), batch)[0]
        scores = usual, got, batch["tokens", "engine_log_prob"]
        allowed, *errors = ((x - expected)[batch["tokens", "sampled"]].abs().median() for x in scores)
    assert policy.backbone.fast and 0 < min(errors) <= max(errors) < 2 * allowed
    assert torch.cosine_similarity(gradient(model, got.sum()), gradient(model, expected.sum()), 0) > 0.7


def test_it_learns_to_write_low_tokens(kind):
    def low_tokens(completion_ids):
        return [sum(token < VOCABULARY // 2 for token in ids) / len(ids) for ids in completion_ids]

    policy = Policy(shrunken_model(kind), tiny_tokenizer())
    tasks = rlkit.Tasks([{"prompt": "a"}, {"prompt": "bc"}], rewards=[low_tokens])
    settings = {"num_generations": 16, "max_completion_length": 2, "raw_prompts": True}
    learner, rewards = rlkit.Learner(rlkit.GRPOLoss(policy), 0.02), []
    for batch in itertools.islice(rlkit.Collector(tasks, LocalEngine(policy), 2, **settings), 25):
        rewards.append(batch["reward"].mean().item())
        if rewards[-1] > 0.9:
            break
        learner.step(rlkit.GroupAdvantage()(batch))
    assert rewards[0] < 0.8 < 0.9 < rewards[-1]
