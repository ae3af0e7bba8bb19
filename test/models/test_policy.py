import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import FAST, PLAIN, gradient, plain_scores, ragged_batch, relative_error, tiny_model, tiny_policy

from rlkit.data import from_rows
from rlkit.errors import InputError
from rlkit.models import LoRA, Policy, ScalarModel
from rlkit.models.forward import head, kernels, tree_attention


def assert_equals_transformers(policy, batch, tolerance=1e-4):
    scores = policy(batch)
    log_prob, entropy = plain_scores(policy.model, batch)
    torch.testing.assert_close(scores.log_prob, log_prob, atol=tolerance, rtol=0)
    torch.testing.assert_close(scores.entropy, entropy, atol=tolerance, rtol=0)
    a, b = torch.randn(2, *log_prob.shape, generator=torch.Generator().manual_seed(0)).to(policy.device)
    got = gradient(policy, (a * scores.log_prob + b * scores.entropy).sum())
    assert relative_error(got, gradient(policy, (a * log_prob + b * entropy).sum())) < tolerance


@pytest.mark.parametrize("kind", [*FAST, *PLAIN])
def test_scores_and_gradients_equal_plain_transformers(kind, device):
    policy = Policy(tiny_model(kind).to(device))
    assert policy.backbone.fast == (kind in FAST)
    assert_equals_transformers(policy, ragged_batch())


@pytest.mark.parametrize(("kind", "kept"), [("llama", 0), ("llama", 1), ("gemma2", 2), ("phi", 1), ("granite", 3)])
def test_kept_and_recomputed_slices_of_the_logits_change_nothing(kind, kept, monkeypatch, device):
    batch, policy = ragged_batch(groups=1), Policy(tiny_model(kind, vocab_size=1400).to(device))
    batch["tokens", "id"] *= 5
    states = len(policy(batch).states.before(batch["tokens", "sampled"]).unique())
    monkeypatch.setitem(head._LOGITS_AT_ONCE, device, 1)  # Three slices, of 512 tokens at most.
    monkeypatch.setattr(head, "_LOGITS_KEPT", kept * 512 * states)
    assert_equals_transformers(policy, batch)

    loss, products, linear = policy(batch).log_prob.sum(), [], kernels.linear
    monkeypatch.setattr(kernels, "linear", lambda x, w, *bias: products.append(len(w) > 300) or linear(x, w, *bias))
    first = torch.autograd.grad(loss, policy.head.linear.weight, retain_graph=True)
    assert sum(products) == 3 - kept
    torch.testing.assert_close(torch.autograd.grad(loss, policy.head.linear.weight), first)


@pytest.mark.parametrize(("tile", "triangle", "worth_products"), [(1, 1, 0), (3, 2, 6), (2, 5, 10**6), (99, 3, 0)])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2"])
def test_the_size_and_the_kernel_of_a_tile_change_nothing(kind, tile, triangle, worth_products, monkeypatch, device):
    policy, batch = Policy(tiny_model(kind).to(device)), ragged_batch(groups=2, size=2)
    for name, value in {"_TILE": tile, "_TRIANGLE": triangle, "_WORTH_PRODUCTS": worth_products}.items():
        monkeypatch.setattr(tree_attention, name, value)
    assert_equals_transformers(policy, batch)


@pytest.fixture(scope="module", params=["llama", "gemma2"])
def policy(request):
    return tiny_policy(request.param)


@given(
    st.lists(st.lists(st.tuples(st.integers(0, 1), st.booleans()), max_size=9), min_size=1, max_size=8), st.randoms()
)
def test_any_set_of_sequences_scores_as_the_rows_do_alone(policy, sequences, rng):
    rows = [
        {
            "tokens": {"id": [rng.randrange(2), *(t for t, _ in row)], "sampled": [False, *(s for _, s in row)]},
            "temperature": rng.choice([0.5, 1.0]),
        }
        for row in sequences
    ]
    batch = from_rows(rows)
    with torch.no_grad():
        torch.testing.assert_close(policy(batch).log_prob, plain_scores(policy.model, batch)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("value", [0.0, 1e-38, 1e-9])
def test_a_norms_weight_may_vanish(value):
    policy = tiny_policy()
    policy.model.model.layers[1].input_layernorm.weight.data[::2] = value
    assert_equals_transformers(policy, ragged_batch())


def test_a_shared_token_is_computed_once():
    policy, batch, seen = tiny_policy(), ragged_batch(), []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))
    policy(batch)
    rows = [row[: n - 1] for row, n in zip(batch["tokens", "id"].tolist(), batch["length"].tolist(), strict=True)]
    assert seen == [len({tuple(row[: i + 1]) for row in rows for i in range(len(row))})]


@pytest.mark.parametrize("kind", ["llama", "phi3", "gpt2"])
def test_dropout_is_off_while_scoring_and_the_model_is_left_alone(kind):
    policy, batch = tiny_policy(kind).train(), ragged_batch()
    assert torch.equal(policy(batch).log_prob, policy(batch).log_prob)
    assert policy.model.training
    assert policy.model.config._attn_implementation == "eager"


def test_activation_checkpointing_replays_the_tree(model_folder):
    calls = []
    policy = Policy.from_pretrained(model_folder, device="cpu", dtype="float32", gradient_checkpointing=True)
    policy.model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    policy(ragged_batch()).log_prob.sum().backward()
    assert len(calls) == 2
    assert_equals_transformers(policy, ragged_batch())


def test_rope_that_depends_on_length_does_not_see_a_rows_neighbours():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 100.0}
    policy = tiny_policy("phi3", rope_parameters=rope, original_max_position_embeddings=14, max_position_embeddings=56)
    batch = ragged_batch()
    assert batch["length"].min() < 14 < batch["length"].max()
    assert policy.backbone.fast
    assert_equals_transformers(policy, batch)


def test_an_unknown_change_to_the_logits_is_not_dropped():
    model = tiny_model()
    model.register_forward_hook(lambda _, __, output: setattr(output, "logits", output.logits.clamp(-3, 3)))
    assert_equals_transformers(Policy(model), ragged_batch())


def test_a_window_that_the_model_ignores_is_not_applied():
    assert_equals_transformers(tiny_policy("llama", sliding_window=4), ragged_batch())


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "qwen3", "gpt2"])
def test_bfloat16_is_close_to_float32(kind, device):
    model, batch = tiny_model(kind, initializer_range=0.1).to(device), ragged_batch()
    got, expected = Policy(model, dtype="bfloat16")(batch).log_prob, plain_scores(model, batch)[0]
    assert 0 < (got - expected).abs().max() < 0.1
    assert relative_error(gradient(model, got.sum()), gradient(model, expected.sum())) < 0.04


def test_a_bfloat16_model_moves_at_a_small_learning_rate():
    policy = Policy(tiny_model().bfloat16())
    before = policy.model.model.norm.weight.clone()
    policy(ragged_batch()).log_prob.sum().backward()
    torch.optim.AdamW(policy.parameters(), lr=1e-6, weight_decay=0).step()
    assert policy.dtype == torch.bfloat16
    assert (policy.model.model.norm.weight != before).all()


@pytest.mark.parametrize("fused", [True, False])
def test_the_version_follows_any_optimiser_of_these_weights(fused):
    other = tiny_policy()
    policy = copy.deepcopy(other)
    policy(ragged_batch()).log_prob.sum().backward()
    torch.optim.AdamW(policy.model.model.layers[1].parameters(), fused=fused).step()
    assert (policy.version, other.version) == (1, 0)
    policy.load_state_dict(other.state_dict())
    assert policy.version == 2


def test_a_batch_from_another_tokenizer_is_refused():
    with pytest.raises(InputError, match="another tokenizer"):
        tiny_policy(vocab_size=50)(ragged_batch())


@pytest.mark.parametrize("kind", [Policy, ScalarModel])
def test_a_name_in_the_place_of_a_model_is_explained(kind):
    with pytest.raises(InputError, match=rf"{kind.__name__}\.from_pretrained"):
        kind("HuggingFaceTB/SmolLM2-135M-Instruct")


def test_a_missing_model_is_named(tmp_path):
    with pytest.raises(InputError, match="Cannot load the model"):
        Policy.from_pretrained(tmp_path)


@pytest.mark.gpu
@pytest.mark.slow
def test_compiled_operations_give_the_same_gradient(monkeypatch):
    monkeypatch.setattr(kernels, "_WORTH_COMPILING", 1)
    assert_equals_transformers(Policy(tiny_model("granite").cuda()), ragged_batch())


@pytest.mark.gpu
@pytest.mark.slow
def test_a_long_row_never_holds_its_logits():
    policy = Policy(tiny_model(vocab_size=150_000, max_position_embeddings=8000).cuda(), dtype="bfloat16")
    batch = from_rows([{"tokens": {"id": list(range(8000)), "sampled": [False] + [True] * 7999}}])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    policy(batch).log_prob.sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 8000 * 150_000 * 4
    assert gradient(policy).isfinite().all()


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2", "phi3"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_adapter_scores_and_learns_as_under_plain_peft(kind, device):
    model = LoRA(r=4, alpha=6).add_to(tiny_model(kind).to(device)).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    assert_equals_transformers(Policy(model), ragged_batch())
    exact, rounded = (Policy(model, dtype=dtype)(ragged_batch()).log_prob.sum() for dtype in ("float32", "bfloat16"))
    assert relative_error(gradient(model, rounded), gradient(model, exact)) < 0.1
