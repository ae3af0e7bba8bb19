import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import FAST, PLAIN, VOCABULARY, plain_log_probs, tiny_model, tiny_policy, tiny_tokenizer

from rlkit.engines import LocalEngine, Request, Sampling
from rlkit.engines.local import slots
from rlkit.errors import InputError, RunError
from rlkit.models import LoRA, Policy

WARM = Sampling(temperature=0.7, ignore_eos=True)


def requests(seed=0, sampling=WARM, **options):
    rng = random.Random(seed)
    system = rng.choices(range(VOCABULARY), k=6)
    prompts = [system + rng.choices(range(VOCABULARY), k=k) for k in (1, 4, 7)] + [[5]]
    return [Request(p, rng.randint(1, 20), rng.getrandbits(60), sampling, **options) for p in prompts for _ in range(3)]


@torch.no_grad()
def gap(model, request, generation):
    """The largest difference from the log-probs that plain transformers gives these tokens."""
    full = plain_log_probs(model, [*request.prompt, *generation.ids], request.sampling.temperature).cpu()
    expected = full[len(request.prompt) - 1 : -1].gather(1, torch.tensor(generation.ids)[:, None])[:, 0]
    return float((expected - torch.tensor(generation.log_probs)).abs().max())


def worst_gap(engine, asked):
    return max(gap(engine.policy.model, *pair) for pair in zip(asked, engine.generate(asked), strict=True))


def count_inputs(engine):
    seen = []
    engine.snapshot.model.get_input_embeddings().register_forward_hook(lambda _, x, __: seen.append(x[0].numel()))
    return seen


@torch.no_grad()
def perturb(policy):
    for weight in policy.parameters():
        if weight.requires_grad:
            weight += 0.05 * torch.randn_like(weight)
    policy.mark_updated()


@pytest.mark.parametrize("kind", [*FAST, *PLAIN])
def test_log_probs_equal_plain_transformers_before_and_after_an_update(kind, device):
    engine = LocalEngine(Policy(tiny_model(kind).to(device)))
    assert engine.snapshot.fast == (kind in FAST)
    assert worst_gap(engine, requests(continues=True)) < 2e-4
    perturb(engine.policy)
    assert worst_gap(engine, requests(continues=True)) < 2e-4


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gemma3_text", "qwen3", "gpt2", "jamba"])
def test_bfloat16_decoding_is_close_to_float32(kind, device):
    engine = LocalEngine(Policy(tiny_model(kind, initializer_range=0.1).to(device), dtype="bfloat16"))
    assert 0 < worst_gap(engine, requests()) < 0.15


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma3_text"])
def test_the_attention_for_many_keys_and_few_queries_changes_nothing(kind, monkeypatch):
    bags, bag = [], torch.embedding_bag
    monkeypatch.setattr(slots, "_MANY_KEYS", 0)
    monkeypatch.setattr(torch, "embedding_bag", lambda *args: bags.append(1) or bag(*args))
    assert worst_gap(LocalEngine(tiny_policy(kind)), requests()) < 2e-4
    assert bags


@pytest.fixture(scope="module")
def policy():
    return tiny_policy("gemma3_text")


@given(st.integers(0, 99), st.integers(90, 900), st.integers(1, 12), st.randoms(use_true_random=False))
def test_any_arrival_order_and_budget_gives_the_same_tokens(policy, seed, tokens, max_rows, rng):
    asked = requests(seed, Sampling(temperature=rng.choice([0, 1])), continues=True)
    expected = dict(zip(asked, LocalEngine(policy).generate(asked), strict=True))
    token_bytes = 2 * 2 * 2 * 8 * 4
    engine, done, arriving = LocalEngine(policy, tokens * token_bytes, max_rows), {}, rng.sample(asked, len(asked))
    decoder = engine.decoder
    while len(done) < len(asked):
        for _ in range(min(len(arriving), rng.randint(1, 4))):
            engine.add(arriving.pop())
        done.update(engine.step())
        held = decoder.rows.nbytes + decoder.prefixes.nbytes + decoder.cache.size * token_bytes
        assert held <= tokens * token_bytes
    assert [done[request].ids for request in asked] == [expected[request].ids for request in asked]


def test_a_prefix_is_prefilled_once_and_finished_rows_leave():
    engine = LocalEngine(tiny_policy())
    seen, asked = count_inputs(engine), requests()
    engine.generate(asked)
    assert seen[0] == len({tuple(r.prompt[:i]) for r in asked for i in range(1, len(r.prompt))})
    assert 0 <= sum(request.max_tokens for request in asked) - sum(seen[1:]) < 2 * len(asked)


@pytest.mark.parametrize("temperature", [0.05, 0.2])
def test_siblings_are_decoded_once_while_their_tokens_agree(temperature):
    engine = LocalEngine(tiny_policy())
    asked = [Request([3, 4, 5 + i % 2], 6, i, Sampling(temperature, ignore_eos=True)) for i in range(24)]
    seen, drawn = count_inputs(engine), engine.generate(asked)
    paths = [(*request.prompt, *generation.ids) for request, generation in zip(asked, drawn, strict=True)]
    distinct = [len({path[: 3 + step] for path in paths}) for step in range(6)]
    assert distinct[0] < distinct[-1]
    assert seen[1:] == [count if count <= 0.85 * 24 else 24 for count in distinct]
    assert max(gap(engine.policy.model, *pair) for pair in zip(asked, drawn, strict=True)) < 2e-3
    assert [generation.ids for generation in drawn] == [engine.generate([request])[0].ids for request in asked]


def test_a_later_turn_computes_only_what_is_new(device):
    engine = LocalEngine(Policy(tiny_model().to(device)))
    first = requests(continues=True)
    later = [
        Request([*request.prompt, *generation.ids, 7, 8, 9], 4, i, WARM, continues=True)
        for i, (request, generation) in enumerate(zip(first, engine.generate(first), strict=True))
    ]
    seen = count_inputs(engine)
    assert worst_gap(engine, later) < 2e-4
    assert seen[0] <= 3 * len(later)


def test_the_cache_holds_an_episodes_tokens_once():
    engine, prompt = LocalEngine(tiny_policy()), [3, 4, 5]
    for turn in range(4):
        (drawn,) = engine.generate([Request(prompt, 5, turn, WARM, continues=True)])
        prompt = [*prompt, *drawn.ids]
        assert 0 <= engine.decoder.cache.size - (len(prompt) - 1) <= 2  # The first prompt has an entry of its own.


def test_a_running_request_outlives_an_update_and_a_new_one_never_reads_its_cache(device):
    engine = LocalEngine(Policy(tiny_model().to(device)))
    running = Request(list(range(10, 30)), 40, 0, WARM, continues=True)
    engine.add(running)
    assert not engine.step()
    perturb(engine.policy)
    sibling, done = Request(running.prompt, 5, 1, WARM), {}
    engine.add(sibling)
    while len(done) < 2:
        done.update(engine.step())
    assert (done[running].versions[0], done[running].versions[-1], set(done[sibling].versions)) == (0, 1, {1})
    assert gap(engine.policy.model, sibling, done[sibling]) < 2e-4
    assert worst_gap(engine, [Request([*running.prompt, *done[running].ids, 3], 5, 2, WARM)]) < 2e-4


def test_lora_reaches_the_engine_and_syncs_leave_a_bfloat16_base_untouched():
    policy = Policy(LoRA(r=4).add_to(tiny_model()))
    perturb(policy)
    assert worst_gap(LocalEngine(policy), requests()) < 2e-4

    policy = Policy(LoRA(r=4).add_to(tiny_model().bfloat16()))
    engine = LocalEngine(policy)
    base = {name: weight.clone() for name, weight in policy.named_parameters() if not weight.requires_grad}
    for _ in range(100):
        perturb(policy)
        engine.sync()
    assert all(torch.equal(policy.get_parameter(name), weight) for name, weight in base.items())
    assert {weight.dtype for weight in base.values()} == {torch.bfloat16}


@pytest.mark.parametrize("kind", ["llama", "jamba"])
def test_samples_follow_the_full_softmax_whatever_the_generation_config_says(kind):
    policy = tiny_policy(kind)
    policy.model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=50.0)
    drawn = LocalEngine(policy).generate([Request([4, 5, 6], 1, seed) for seed in range(4000)])
    counts = torch.bincount(torch.tensor([generation.ids[0] for generation in drawn]), minlength=VOCABULARY)
    expected = 4000 * plain_log_probs(policy.model, [4, 5, 6])[-1].exp().detach()
    common = expected > 5
    chi_square, cells = ((counts - expected).square() / expected)[common].sum(), common.sum()
    assert chi_square < cells + 4 * (2 * cells) ** 0.5


@pytest.mark.parametrize("kind", ["llama", "jamba"])
def test_the_generation_configs_penalties_change_no_log_prob(kind):
    policy = tiny_policy(kind)
    policy.model.generation_config.update(repetition_penalty=50.0, no_repeat_ngram_size=1)
    assert worst_gap(LocalEngine(policy), requests()) < 2e-4


@pytest.mark.parametrize("kind", ["llama", "jamba"])
def test_every_end_token_stops_a_row_and_is_kept(kind):
    policy = tiny_policy(kind)
    policy.model.generation_config.eos_token_id = list(range(20, 30))
    asked = [Request([4, 5], 30, seed, Sampling(stop_token_ids=range(30, 40))) for seed in range(100)]
    generations = LocalEngine(policy).generate(asked)
    ends = {0, *range(20, 40)}
    for generation in generations:
        assert not ends & set(generation.ids[:-1])
        assert generation.stop_reason == ("stop" if generation.ids[-1] in ends else "length")
        assert generation.stop_reason == "stop" or len(generation.ids) == 30
    assert {g.ids[-1] // 10 for g in generations if g.stop_reason == "stop"} >= {2, 3}


@pytest.mark.parametrize("source", ["tokenizer", "config", "generation_config"])
def test_an_end_token_that_only_one_source_names_stops_a_row(source):
    policy = tiny_policy()
    (free,) = LocalEngine(policy).generate([Request([4, 5], 8, 0, Sampling(ignore_eos=True))])
    assert not {0, free.ids[3]} & set(free.ids[:3]) and free.ids[3] != 0
    (policy.tokenizer if source == "tokenizer" else getattr(policy.model, source)).eos_token_id = free.ids[3]
    (stopped,) = LocalEngine(policy).generate([Request([4, 5], 8, 0)])
    assert (stopped.ids, stopped.stop_reason) == (free.ids[:4], "stop")


def test_a_stop_string_may_span_tokens(device):
    engine = LocalEngine(Policy(tiny_model().to(device), tiny_tokenizer()))
    (free,) = engine.generate([Request([4, 5], 200, 3, WARM)])
    texts = [engine.policy.tokenizer.decode(free.ids[i : i + 2]) for i in range(len(free.ids) - 1)]
    at = next(i for i, text in enumerate(texts) if i > 3 and text.isascii() and len(text) == 2)
    (cut,) = engine.generate([Request([4, 5], 200, 3, Sampling(0.7, stop=texts[at], ignore_eos=True))])
    assert (cut.ids, cut.stop_reason) == (free.ids[: at + 2], "stop")


def test_an_aborted_request_is_gone_and_harms_no_other():
    engine, asked = LocalEngine(tiny_policy()), [Request([4, 5, i], 9, i, WARM) for i in range(3)]
    expected = engine.generate(asked)
    for request in asked:
        engine.add(request)
    engine.step()
    engine.abort(asked[0])
    done = dict(pair for _ in range(12) for pair in engine.step())
    assert {request: done[request].ids for request in done} == {asked[i]: expected[i].ids for i in (1, 2)}


def test_what_cannot_fit_is_refused():
    with pytest.raises(InputError, match="memory_budget"):
        LocalEngine(tiny_policy(), memory_budget=1000).add(Request([1, 2], 100))
    with pytest.raises(InputError, match="context of 2048"):
        LocalEngine(tiny_policy()).add(Request([1] * 2000, 100))


def test_diverged_weights_stop_sampling():
    policy = tiny_policy()
    policy.model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        LocalEngine(policy).generate(requests())
