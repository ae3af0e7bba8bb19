"""Routing replay. The oracle is plain ``transformers``, whose routers are read, or made to pick given experts."""

import copy
import itertools

import numpy as np
import pytest
import torch
from engines.test_local import WARM, perturb, requests
from shrunken import shrunken_model
from tiny import gradient, plain_scores, relative_error, tiny_tokenizer

import rlkit
from rlkit import InputError, LocalEngine, Policy
from rlkit.data import cat, from_rows, load_batch, save_batch
from rlkit.engines import Request
from rlkit.episodes import Call, Trace, to_rows

EXPERTS = ("tokens", "experts")
slow = pytest.mark.slow


def sampled(engine, asked):
    task = rlkit.Task(0, "")
    pairs = enumerate(zip(asked, engine.generate(asked), strict=True))
    rows = [to_rows(Trace(task, i, [Call(request.input, drawn)], reward=i % 3))[0] for i, (request, drawn) in pairs]
    return from_rows([row | {"temperature": WARM.temperature} for row in rows])


def plain_choices(policy, ids):
    """``[tokens, routers, k]``, as the experts of the plain model are given them."""
    seen = []
    modules = [module for name, module in policy.model.named_modules() if name.endswith(".experts")]
    hooks = [module.register_forward_pre_hook(lambda _, args: seen.append(args[1])) for module in modules]
    policy.model(input_ids=torch.as_tensor(ids)[None], use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(seen, 1).sort(2).values + 1


def plain_replay(model, batch):
    """For Qwen3-MoE: its router, written out, with the batch's experts. A row at a time."""
    model_rows = []
    for i, length in enumerate(batch["length"].tolist()):

        def route(router, args, output, given):
            chosen = torch.where(given > 0, given.long() - 1, output[2])
            return output[0], (args[0] @ router.weight.T).softmax(1).gather(1, chosen), chosen

        hooks = [
            layer.mlp.gate.register_forward_hook(lambda *args, given=given: route(*args, given))
            for layer, given in zip(model.model.layers, batch[EXPERTS][i, :length].unbind(1), strict=True)
        ]
        model_rows.append(plain_scores(model, batch[i : i + 1])[0])
        for hook in hooks:
            hook.remove()
    return torch.cat(model_rows)


@pytest.mark.parametrize(
    "kind, plain",
    [
        ("qwen3_moe", False),
        ("qwen3_moe", True),
        *(pytest.param(x, False, marks=slow) for x in ("gpt_oss", "deepseek_v3", "nemotron_h", "gemma4_text")),
    ],
)
def test_an_engine_reports_what_the_plain_model_chooses(kind, plain):
    policy = Policy(shrunken_model(kind))
    policy.backbone.fast_pictures &= not plain
    engine, asked = LocalEngine(policy), requests(continues=True)[1::2]
    for _ in range(2):  # The second turn comes from the prefix cache.
        drawn = engine.generate(asked)
        for request, generation in zip(asked, drawn, strict=True):
            got = torch.from_numpy(np.concatenate(generation.experts))
            expected = plain_choices(policy, [*request.prompt, *generation.ids[:-1]])
            # Past the last keys and values, a prompt's tokens are not computed.
            assert got[:, 0].all() and got[len(request.prompt) - 1 :].all()
            assert torch.equal(got, expected.where(got > 0, 0).short())
        asked = [Request([*r.prompt, *g.ids, 9], 3, 0, WARM) for r, g in zip(asked, drawn, strict=True)]


@pytest.mark.parametrize("path", ["tree", "trunk", "checkpointed", "plain"])
def test_the_learner_takes_each_rows_own_experts_and_trains_the_routers(path):
    policy = Policy(shrunken_model("qwen3_moe", num_hidden_layers=2))
    engine, asked = LocalEngine(policy), [Request([*range(9, 29), i % 2], 3 + i, i, WARM) for i in range(4)]
    old = sampled(engine, asked)
    perturb(policy)
    new = sampled(engine, asked)
    new["episode"] += 4
    perturb(policy)
    batch = rlkit.GroupAdvantage()(cat([old, new])).exclude(("tokens", "engine_log_prob"))
    assert not torch.equal(old[EXPERTS][0, :20], new[EXPERTS][0, :20])  # The same prompt, routed in two ways.

    model = copy.deepcopy(policy.model)
    expected, mask = plain_replay(model, batch), batch["tokens", "sampled"]
    assert (expected - plain_scores(model, batch)[0]).abs().max() > 0.01
    if path == "checkpointed":
        policy.model.gradient_checkpointing_enable()
    policy.backbone.fast &= path != "plain"
    torch.testing.assert_close(policy.log_probs(batch), expected, atol=1e-4, rtol=0)

    optimizer, seen = torch.optim.SGD(policy.parameters(), 0.0), []
    optimizer.register_step_pre_hook(lambda *_: seen.append(gradient(policy)))
    budget = 1000 if path == "tree" else 28
    rlkit.Learner(rlkit.GRPOLoss(policy), optimizer=optimizer, token_budget=budget, max_grad_norm=None).step(batch)
    (-(expected * batch["tokens", "advantage"]).sum() / mask.sum()).backward()
    assert relative_error(seen[0], gradient(model)) < 1e-4 and model.model.layers[0].mlp.gate.weight.grad.any()


@slow
def test_a_replayed_expert_keeps_its_gate_outside_the_learners_best_group():
    grouped, free = (
        Policy(shrunken_model("deepseek_v2", topk_method=method, n_group=2, topk_group=1))
        for method in ("group_limited_greedy", "greedy")
    )
    batch = sampled(LocalEngine(free), requests()[:3])
    batch[EXPERTS][batch[EXPERTS].sum(-1) == 0] = torch.tensor([1, 8], dtype=torch.int16)
    assert (grouped.log_probs(batch.exclude(EXPERTS)) - free.log_probs(batch)).abs().max() > 0.01
    torch.testing.assert_close(grouped.log_probs(batch), free.log_probs(batch), atol=1e-4, rtol=0)


@slow
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "deepseek_v3", "llama4_text", "gemma4_text", "qwen3_next"])
def test_replay_narrows_the_gap_to_the_engine_in_bfloat16(kind):
    policy = Policy(shrunken_model(kind), dtype="bfloat16")
    batch = sampled(LocalEngine(policy), [Request([5, 6, seed], 24, seed, WARM) for seed in range(24)])
    replayed, own = (
        (policy.log_probs(rows) - batch["tokens", "engine_log_prob"]).square().sum()
        for rows in (batch, batch.exclude(EXPERTS))
    )
    assert replayed < 0.8 * own


def test_experts_stay_with_their_tokens_through_turns_buffers_and_files(tmp_path):
    class Again:
        async def reset(self, task):
            return task.prompt

        async def step(self, message):
            return rlkit.Step("more")

    policy = Policy(shrunken_model("qwen3_moe", num_hidden_layers=2), tiny_tokenizer())
    tasks = rlkit.Tasks([{"prompt": "a"}], [lambda completion_ids: [x[0] for x in completion_ids]], env=Again)
    settings = {"num_generations": 2, "max_turns": 3, "max_turn_length": 2, "ignore_eos": True}
    collector = rlkit.Collector(tasks, LocalEngine(policy), 1, **settings)
    buffer = rlkit.ReplayBuffer(4)
    for batch in itertools.islice(collector, 2):
        buffer.extend(batch)
    save_batch(buffer.sample(2), tmp_path / "batch")
    batch = load_batch(tmp_path / "batch")
    assert batch["tokens", "turn"].max() == 3
    for ids, experts, length in zip(batch["tokens", "id"], batch[EXPERTS], batch["length"], strict=True):
        assert torch.equal(experts[: length - 1, 0], plain_choices(policy, ids[: length - 1])[:, 0].short())

    without = sampled(LocalEngine(policy, routing_replay=False), requests()[:1])
    assert without.get(EXPERTS, None) is None
    assert not cat([batch, without])[EXPERTS][-1].any()


def test_a_reference_makes_its_own_choices_and_another_model_refuses_them():
    policy = Policy(shrunken_model("qwen3_moe", num_hidden_layers=2))
    batch = sampled(LocalEngine(policy), requests()[:3])
    other = Policy(shrunken_model("qwen3_moe", seed=1, num_hidden_layers=1)).requires_grad_(False)
    scored = rlkit.ReferenceLogProb(other)(batch)["tokens", "ref_log_prob"]
    torch.testing.assert_close(scored, plain_scores(other.model, batch)[0], atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="recorded with another model"):
        other(batch)
