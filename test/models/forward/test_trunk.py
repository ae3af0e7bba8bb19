"""A prefix that spans micro-batches is computed once, and the gradient is that of plain ``transformers``."""

import contextlib
import gc
import random
import weakref
from collections import Counter

import pytest
import torch
from flash import use_stand_ins
from hypothesis import given
from hypothesis import strategies as st
from tiny import FAST, gradient, plain_scores, relative_error, tiny_model, tiny_policy
from torch.nn.functional import logsigmoid
from transformers import AutoModelForSequenceClassification

from rlkit import (
    BradleyTerryLoss,
    DPOLoss,
    GroupAdvantage,
    GRPOLoss,
    Learner,
    LoRA,
    Policy,
    PPOLoss,
    ScalarModel,
    SFTLoss,
    ValueHead,
)
from rlkit.data import from_rows
from rlkit.models.forward.micro_batches import plan_trunks

SYSTEM = list(range(200, 224))
"""No other part of a row has these tokens."""
BUDGET = 36


def prompted_batch(prompts=(SYSTEM, SYSTEM), size=2, parts=2, seed=0):
    """A group for each prompt. Its first episode has ``parts`` rows."""
    rng, rows = random.Random(seed), []
    for group, start in enumerate(prompts):
        prompt = [*start, group, rng.randrange(200)]
        for sample in range(size):
            for part in range(1 if sample else parts):
                completion = [rng.randrange(200) for _ in range(rng.randint(4, 7))]
                tokens = {"id": prompt + completion, "sampled": [False] * len(prompt) + [True] * len(completion)}
                for name in ("advantage", "value", "value_target", "ref_log_prob"):
                    tokens[name] = [rng.gauss(0, 1) * sampled for sampled in tokens["sampled"]]
                ids = {"group": group, "episode": group * size + sample, "part": part}
                rows.append({"tokens": tokens, "reward": -sample, "temperature": 0.7, **ids})
    return from_rows(rows)


def tokens_read(model):
    """Counts, from now on, how often each token id is embedded."""
    counts = Counter()
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: counts.update(ids[0].flatten().tolist()))
    return counts


def learned(objective, batch, token_budget=BUDGET):
    """The gradient of one step, which must take several passes."""
    learner, seen, passes = Learner(objective, max_grad_norm=None, token_budget=token_budget), [], []
    learner.optimizer.register_step_pre_hook(lambda *_: seen.append(gradient(objective)))
    objective.register_forward_hook(lambda *_: passes.append(1))
    learner.step(batch)
    assert len(passes) > 1
    return seen[0]


def token_mean(values, batch):
    sampled = batch["tokens", "sampled"].to(values.device)
    return values[sampled].mean()


def policy_loss(model, batch):
    return -token_mean(plain_scores(model, batch)[0] * batch["tokens", "advantage"].to(model.device), batch)


def assert_once_and_exact(objective, batch, loss, tolerance=1e-4):
    expected = gradient(objective, loss)
    models = [module.model for module in objective.modules() if isinstance(module, Policy | ScalarModel)]
    counts = [tokens_read(model) for model in models]
    assert relative_error(learned(objective, batch), expected) < tolerance
    assert {count[token] for count in counts for token in SYSTEM[:-1]} == {1}


def recompute(model):
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()


@pytest.mark.parametrize("kind", FAST)
def test_a_trunk_is_computed_once_and_gives_the_plain_gradient(kind, device):
    model, batch = tiny_model(kind).to(device), prompted_batch()
    assert_once_and_exact(GRPOLoss(Policy(model)), batch, policy_loss(model, batch))


@pytest.mark.parametrize(
    "traits",
    [
        "recompute",
        "lora",
        "lora recompute",
        "frozen_embeddings",
        "frozen_embeddings frozen_layer recompute",
        "bfloat16",
        "bfloat16 lora recompute",
    ],
)
def test_a_trunk_with_recomputed_frozen_or_rounded_weights(traits, device):
    traits, batch = traits.split(), prompted_batch()
    model = tiny_model("mistral", initializer_range=0.1, sliding_window=12).to(device)
    if "recompute" in traits:
        recompute(model)
    if "lora" in traits:  # The first layer's keys then have no gradient, and its values do.
        model = LoRA(4, target_modules=["q_proj", "v_proj"]).add_to(model).eval()
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.1)
    if "frozen_embeddings" in traits:
        model.get_input_embeddings().requires_grad_(False)
    if "frozen_layer" in traits:
        model.model.layers[0].requires_grad_(False)
    dtype, tolerance = ("bfloat16", 0.05) if "bfloat16" in traits else ("float32", 1e-4)
    assert_once_and_exact(GRPOLoss(Policy(model, dtype=dtype)), batch, policy_loss(model, batch), tolerance)


def test_a_trunk_in_the_layout_of_the_gpus_kernel(monkeypatch):
    model, batch = tiny_model("gemma3_text"), prompted_batch()
    objective = GRPOLoss(Policy(model))
    calls = use_stand_ins(monkeypatch)
    assert_once_and_exact(objective, batch, policy_loss(model, batch))
    assert calls


def test_tokens_of_the_trunk_are_trained_on(device):
    model, batch = tiny_model().to(device), prompted_batch()
    batch["tokens", "sampled"][:, 3:20] = True
    batch["temperature"] = torch.ones(len(batch))
    assert_once_and_exact(SFTLoss(Policy(model)), batch, -token_mean(plain_scores(model, batch)[0], batch))


def test_prompts_that_share_only_their_start_get_a_trunk_each():
    first, second = SYSTEM[:4] + list(range(224, 244)), SYSTEM[:4] + list(range(244, 264))
    model, batch = tiny_model(), prompted_batch([first, second], size=4)
    expected, counts = gradient(model, policy_loss(model, batch)), tokens_read(model)
    assert relative_error(learned(GRPOLoss(Policy(model)), batch), expected) < 1e-4
    assert [counts[token] for token in (SYSTEM[0], first[-1], second[-1])] == [2, 1, 1]


def test_a_trunk_ends_before_the_last_token_that_any_of_its_rows_reads():
    """The short row lies wholly inside the others' prompt."""
    rows = [SYSTEM[:20], [*SYSTEM, 1, 2], [*SYSTEM, 3, 4]]
    batch = from_rows([{"tokens": {"id": row, "sampled": [False] * (len(row) - 1) + [True]}} for row in rows])
    assert plan_trunks(batch, [[0], [1], [2]], 26) == [tuple(SYSTEM[:18])] * 3
    assert plan_trunks(batch, [[1], [2]], 26) == [tuple(SYSTEM)] * 2
    assert plan_trunks(batch, [[1], [2]], 1000) == [()] * 2
    assert plan_trunks(batch, [[1, 2]], 26) == [()]


@pytest.mark.parametrize("length", [10, 24, 25, 26])
def test_rows_that_end_inside_a_trunk_or_leave_it_are_computed_whole(length):
    policy = tiny_policy()
    rows = [[*SYSTEM, 1, 2, 3], [*SYSTEM, 4, 5][:length], [9, *SYSTEM[1:], 1, 2, 3], [*SYSTEM, 6, 7]]
    batch = from_rows([{"tokens": {"id": row, "sampled": [False] + [True] * (len(row) - 1)}} for row in rows])
    expected = gradient(policy, plain_scores(policy.model, batch)[0].sum())
    with policy.backbone.accumulate(SYSTEM):
        for row in range(len(batch)):
            policy(batch[[row]]).log_prob.sum().backward()
    assert relative_error(gradient(policy), expected) < 1e-4


def test_a_pass_without_a_gradient_leaves_the_trunk_alone():
    policy, batch = tiny_policy(), prompted_batch()
    expected = gradient(policy, plain_scores(policy.model, batch)[0].sum())
    with policy.backbone.accumulate(SYSTEM):
        policy.log_probs(batch)
        policy(batch).log_prob.sum().backward()
    assert relative_error(gradient(policy), expected) < 1e-4


def classifier(device):
    return tiny_model(seed=1, auto=AutoModelForSequenceClassification, num_labels=1).to(device)


def plain_values(body, head, batch):
    """``[N, T]``: ``head`` on the state after each token."""
    return head(body(input_ids=batch["tokens", "id"].to(body.device), use_cache=False).last_hidden_state)[..., 0]


@pytest.mark.parametrize("separate", [False, True])
def test_ppo_with_either_critic(separate, device):
    policy, batch = Policy(tiny_model().to(device)), prompted_batch()
    critic = ScalarModel(classifier(device)) if separate else ValueHead(policy)
    torch.nn.init.normal_(critic.head.weight, std=0.3)
    values = plain_values(critic.backbone.body, critic.head, batch).roll(1, 1)
    error = token_mean((values - batch["tokens", "value_target"].to(device)).square(), batch)
    objective = PPOLoss(policy, critic, vf_coef=1.0, cliprange_value=None)
    assert_once_and_exact(objective, batch, policy_loss(policy.model, batch) + error / 2)


def test_dpo(device):
    model, batch = tiny_model().to(device), prompted_batch()
    rows = (plain_scores(model, batch)[0] - batch["tokens", "ref_log_prob"].to(device)).sum(1)
    episodes = torch.zeros(4, device=device).index_add(0, batch["episode"].to(device), rows)
    loss = -logsigmoid(0.01 * (episodes[::2] - episodes[1::2])).mean()
    assert_once_and_exact(DPOLoss(Policy(model), beta=0.01), batch, loss)


def test_a_reward_model(device):
    model, batch = classifier(device), prompted_batch(parts=1)
    scores = plain_values(model.model, model.score, batch)[range(4), batch["length"] - 1]
    assert_once_and_exact(BradleyTerryLoss(ScalarModel(model)), batch, -logsigmoid(scores[::2] - scores[1::2]).mean())


def test_the_router_loss_sees_the_trunks_tokens(device):
    model, batch = tiny_model("qwen3_moe").to(device), prompted_batch(parts=1)
    batch["tokens", "sampled"][:, 3:20] = True
    loss, sampled = policy_loss(model, batch), batch["tokens", "sampled"].to(device)
    for ids, own in zip(batch["tokens", "id"].to(device), sampled, strict=True):
        for logits in model.model(input_ids=ids[None], output_router_logits=True).router_logits:
            probability = logits[:-1][own[1:]].softmax(1)
            load = probability.topk(2).indices.flatten().bincount(minlength=4) / own.sum()
            loss = loss + 4 * (load * probability).sum() / sampled.sum() / 2
    expected = gradient(model, loss)
    assert relative_error(learned(GRPOLoss(Policy(model), router_aux_loss_coef=1.0), batch), expected) < 1e-4


@contextlib.contextmanager
def failing(model, call, error):
    """The last layer raises at its ``call``-th forward pass. Yields weak references to the first layer's values."""
    values, calls = [], []

    def fail(*_):
        calls.append(1)
        if len(calls) == call:
            raise error

    first, last = model.model.layers
    with (
        first.self_attn.v_proj.register_forward_hook(
            lambda _, __, output: values.append(weakref.ref(output.untyped_storage()))
        ),
        last.input_layernorm.register_forward_hook(fail),
    ):
        yield values
    assert len(calls) >= call


# Without recomputing: the trunk, the first pass, the third. With it, the last is the trunk's backward pass.
@pytest.mark.parametrize(("recomputes", "call"), [(False, 1), (False, 2), (False, 4), (True, 1), (True, 4), (True, 10)])
def test_running_out_of_memory_under_a_trunk_frees_it_and_changes_nothing(recomputes, call):
    model, batch = tiny_model(), prompted_batch(parts=1)
    expected = gradient(model, policy_loss(model, batch))
    if recomputes:
        recompute(model)
    objective = GRPOLoss(Policy(model))
    with failing(model, call, torch.OutOfMemoryError) as values:
        assert relative_error(learned(objective, batch, 35), expected) < 1e-4
    gc.collect()
    assert not any(value() is not None for value in values)


def test_another_error_under_a_trunk_leaves_nothing_behind():
    model, batch = tiny_model(), prompted_batch()
    policy, expected = Policy(model), gradient(model, policy_loss(model, batch))
    with failing(model, 3, KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        learned(GRPOLoss(policy), batch)
    assert relative_error(gradient(model, GRPOLoss(policy)(batch)["loss_objective"]), expected) < 1e-4
    assert relative_error(learned(GRPOLoss(policy), batch), expected) < 1e-4


@pytest.fixture(scope="module")
def windowed():
    return tiny_policy("gemma3_text")


@given(
    st.lists(
        st.tuples(st.sampled_from([1, 12, 20, 24]), st.lists(st.integers(0, 1), max_size=4), st.integers(0, 3)),
        min_size=2,
        max_size=6,
    ),
    st.sampled_from([1, 26, 30]),
    st.integers(0, 99),
)
def test_any_rows_under_any_budget_give_the_plain_gradient(windowed, shapes, token_budget, seed):
    rng, rows = random.Random(seed), []
    for number, (shared, own, episode) in enumerate(shapes):
        ids = SYSTEM[:shared] + own + [rng.choice([0, *SYSTEM[shared : shared + 1]])]
        sampled = [False, *(rng.random() < 0.3 for _ in ids[2:]), number == 0 or rng.random() < 0.8]
        advantage = [rng.gauss(0, 1) * drawn for drawn in sampled]
        tokens = {"id": ids, "sampled": sampled, "advantage": advantage}
        rows.append({"tokens": tokens, "episode": episode, "part": number, "temperature": rng.choice([0.5, 1.0])})
    model, batch = windowed.model, from_rows(rows)
    expected, seen = gradient(model, policy_loss(model, batch)), []
    learner = Learner(GRPOLoss(windowed), 0.0, max_grad_norm=None, token_budget=token_budget)
    learner.optimizer.register_step_pre_hook(lambda *_: seen.append(gradient(model)))
    learner.step(batch)
    assert relative_error(seen[0], expected) < 1e-4


@pytest.mark.parametrize("token_budget", [40, 10_000])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_objective_may_take_its_own_gradient_to_log_it(token_budget, dtype):
    """It gets the whole gradient, and the update stays as it was."""
    seen = []

    class Logging(GRPOLoss):
        def losses(self, batch):
            losses, metrics = super().losses(batch)
            grads = torch.autograd.grad(losses["loss_objective"], [*self.parameters()], retain_graph=True)
            seen.append(torch.cat([grad.flatten() for grad in grads]))
            return losses, metrics

    rows = [{"id": [*SYSTEM, *range(i, i + 9)], "sampled": [False] * len(SYSTEM) + [True] * 9} for i in range(6)]
    batch, updates = GroupAdvantage()(from_rows([{"tokens": x, "reward": i} for i, x in enumerate(rows)])), []
    for kind in (GRPOLoss, Logging):
        policy = Policy(tiny_model(initializer_range=0.05), dtype=dtype)
        learner = Learner(kind(policy), token_budget=token_budget, max_grad_norm=None)
        learner.optimizer.register_step_pre_hook(lambda *_, policy=policy: updates.append(gradient(policy)))
        learner.step(batch)
    assert policy.backbone.takes_trunks == (token_budget > 40)
    for got in (updates[1], sum(seen)):
        assert relative_error(got, updates[0]) < (1e-4 if dtype == "float32" else 0.03)
