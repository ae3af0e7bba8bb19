"""What every engine does. The oracle is plain ``transformers``."""

import contextlib
import random
import threading

import pytest
import torch
from engines.test_local import WARM, gap, perturb, requests, worst_gap
from served import END_TOKENS, servable_policy, vllm_server
from sglang_stand_in import StandIn
from tiny import VOCABULARY, plain_log_probs

from rlkit.engines import LocalEngine, Request, Sampling, SGLangServerEngine, VLLMEngine, VLLMServerEngine
from rlkit.engines.external.vllm_worker import EXTENSION
from rlkit.errors import InputError, RunError

LONG = random.Random(1).choices(range(VOCABULARY), k=300)
QUICK = [("local", False), ("local", True), ("sglang-server", False)]
CASES = [
    pytest.param((kind, lora), id=kind + "-lora" * lora, marks=[] if (kind, lora) in QUICK else pytest.mark.slow)
    for kind in ("local", "sglang-server", "vllm-server", "vllm")
    for lora in (False, True)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """What servers start with: other weights than the policy's, as after an earlier run."""
    policy, folder = servable_policy(), tmp_path_factory.mktemp("served")
    perturb(policy)
    policy.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def vllm_url(folder):
    with vllm_server(folder, "--enable-lora", "--worker-extension-cls", EXTENSION) as (url, _):
        yield url


@pytest.fixture(scope="module", params=CASES)
def started(request, folder):
    kind, lora = request.param
    policy = servable_policy(lora=lora)
    if kind != "local":
        pytest.importorskip("vllm" if kind.startswith("vllm") else "aiohttp")
    with contextlib.ExitStack() as stack:
        if kind == "sglang-server":
            engine = SGLangServerEngine(policy, stack.enter_context(StandIn(folder, lora, incremental=not lora)).url)
        elif kind == "vllm-server":
            engine = VLLMServerEngine(policy, request.getfixturevalue("vllm_url"))
        else:
            engine = {"local": LocalEngine, "vllm": VLLMEngine}[kind](policy, 10**8)
        assert not kind.endswith("server") or engine.sends_adapter == lora
        yield stack.enter_context(engine), {name: weight.clone() for name, weight in policy.state_dict().items()}


@pytest.fixture
def engine(started):
    engine, weights = started
    engine.policy.load_state_dict(weights)
    engine.follows = True
    return engine


def test_log_probs_equal_the_learners_after_each_update_with_a_cached_prompt(engine):
    asked = [*requests(continues=True), Request(LONG, 8, 1, WARM, continues=True)]
    for _ in range(3):
        before = engine.generate(asked)
        assert max(gap(engine.policy.model, *pair) for pair in zip(asked, before, strict=True)) < 1e-3
        assert {version for generation in before for version in generation.versions} == {engine.policy.version}
        perturb(engine.policy)
        assert gap(engine.policy.model, asked[-1], before[-1]) > 0.01


def test_weights_are_right_after_a_rest_with_or_without_an_update(engine):
    for update in (False, True):
        engine.generate(requests())
        engine.rest()
        engine.rest()
        if update:
            perturb(engine.policy)
        assert worst_gap(engine, requests()) < 1e-3


@pytest.mark.parametrize("top_k, top_p", [(5, 1.0), (40, 0.6), (0, 0.6)])
def test_log_probs_are_those_of_the_cut_distribution(engine, top_k, top_p):
    asked = [Request([4, 5, 6], 6, seed, Sampling(0.8, top_p, top_k, ignore_eos=True)) for seed in range(4)]
    if isinstance(engine, SGLangServerEngine) and not top_k:
        with pytest.raises(InputError, match="Set top_k"):
            engine.generate(asked)
        return
    for generation in engine.generate(asked):
        tables = plain_log_probs(engine.policy.model, [4, 5, 6, *generation.ids], 0.8).detach()[2:-1]
        for table, token, log_prob in zip(tables, generation.ids, generation.log_probs, strict=True):
            best, tokens = table.topk(top_k or VOCABULARY)
            kept = best.softmax(0).cumsum(0) - best.softmax(0) < top_p
            assert token in tokens[kept]
            assert log_prob == pytest.approx(float(table[token] - best[kept].logsumexp(0)), abs=1e-3)


def test_greedy_takes_the_likeliest_token_with_certainty(engine):
    (generation,) = engine.generate([Request([4, 5], 8, sampling=Sampling(0, ignore_eos=True))])
    assert generation.ids == plain_log_probs(engine.policy.model, [4, 5, *generation.ids])[1:-1].argmax(1).tolist()
    assert generation.log_probs == [0] * 8


def test_samples_follow_the_full_softmax_whatever_the_generation_config_says(engine):
    drawn = engine.generate([Request([4, 5, 6], 1, seed) for seed in range(400)])
    expected, order = (400 * plain_log_probs(engine.policy.model, [4, 5, 6])[-1].exp().detach()).sort()
    counts = torch.bincount(torch.tensor([generation.ids[0] for generation in drawn]), minlength=VOCABULARY)[order]
    cell = (expected.cumsum(0) // 40).clamp(max=9).long()
    counts, expected = (torch.bincount(cell, weights, 10) for weights in (counts.float(), expected))
    assert ((counts - expected).square() / expected).nansum() < 33.7  # 9 degrees of freedom, p = 1e-4


def test_a_seed_decides_the_tokens_and_no_two_share_a_stream(engine):
    asked = [Request([4, 5], 12, seed, WARM) for seed in (0, 1, 2, 2**32, 2**63 - 1)]
    first = [generation.ids for generation in engine.generate(asked)]
    assert [generation.ids for generation in engine.generate(asked[::-1])] == first[::-1]
    assert len(set(map(tuple, first))) == len(asked)


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_every_end_token_stops_a_row_and_is_kept(engine, ignore_eos):
    sampling = Sampling(2.0, stop_token_ids=[30, 31, 32, 10**6], ignore_eos=ignore_eos)
    generations = engine.generate([Request([4, 5], 20, seed, sampling) for seed in range(32)])
    ends = {30, 31, 32} | (set() if ignore_eos else END_TOKENS)
    for generation in generations:
        assert not ends & set(generation.ids[:-1])
        assert generation.stop_reason == ("stop" if generation.ids[-1] in ends else "length")
        assert generation.stop_reason == "stop" or len(generation.ids) == 20
    drawn = {token for generation in generations for token in generation.ids}
    assert drawn & {20, 21, 22} and drawn & {30, 31, 32}


def test_a_stop_string_may_span_tokens_and_its_last_token_is_kept(engine):
    (free,) = engine.generate([Request([4, 5], 60, 3, WARM)])
    texts = [engine.policy.tokenizer.decode(free.ids[i : i + 2]) for i in range(59)]
    at = next(i for i, text in enumerate(texts) if i > 3 and text.isascii() and len(text) == 2)
    (cut,) = engine.generate([Request([4, 5], 60, 3, Sampling(0.7, stop=texts[at], ignore_eos=True))])
    assert (cut.ids, cut.stop_reason) == (free.ids[: texts.index(texts[at]) + 2], "stop")


def test_an_aborted_request_is_gone_and_harms_no_other(engine):
    dropped, kept = Request([4, 5], 20, 0, WARM), Request([4, 6], 60, 1, WARM)
    (expected,), done = engine.generate([kept]), {}
    engine.add(dropped)
    engine.add(kept)
    done.update(engine.step())
    engine.abort(dropped)
    engine.abort(dropped)
    while kept not in done:
        done.update(engine.step())
    assert {request: generation.ids for request, generation in done.items()} == {kept: expected.ids}


def test_requests_outlive_a_sync_from_another_thread_and_no_version_is_too_new(engine):
    running, short, later = Request(LONG, 250, 0, WARM), Request([4], 5, 1, WARM), Request(LONG, 5, 2, WARM)
    engine.follows, done = False, {}

    def sample(until):
        while until not in done:
            done.update(engine.step())

    engine.sync()
    old = engine.version
    engine.add(running)
    engine.add(short)
    thread = threading.Thread(target=sample, args=(short,), daemon=True)
    thread.start()
    thread.join(60)
    old_model = servable_policy(lora=hasattr(engine.policy.model, "peft_config")).model
    perturb(engine.policy)
    engine.sync()
    engine.add(later)
    sample(later)
    sample(running)

    generation = done[running]
    early = generation.versions.count(old)
    assert 0 < early < 250 and generation.versions == [old] * early + [old + 1] * (250 - early)
    tables = plain_log_probs(old_model, [*LONG, *generation.ids], 0.7).detach()[299:-1]
    same = (tables[range(250), generation.ids] - torch.tensor(generation.log_probs)).abs() < 1e-3
    assert same[:early].all() and not same[early] and same[early:].float().mean() < 0.2
    assert gap(engine.policy.model, later, done[later]) < 1e-3 and set(done[later].versions) == {old + 1}


def test_what_does_not_fit_the_context_is_refused(engine):
    with pytest.raises(InputError, match="context of 20"):
        engine.add(Request([1] * 2000, 100))


def test_diverged_weights_stop_sampling(engine):
    next(weight for weight in engine.policy.parameters() if weight.requires_grad).data.fill_(torch.nan)
    with pytest.raises(RunError, match="not finite"):
        engine.generate(requests())


def test_the_likeliest_tokens_are_those_of_the_sampled_distribution_or_are_refused(engine):
    request = Request([5, 6, 7], 4, 1, Sampling(0.7, ignore_eos=True, top_log_probs=24))
    if isinstance(engine, VLLMServerEngine | SGLangServerEngine):
        with pytest.raises(InputError, match="top_log_probs"):
            engine.add(request)
        return
    drawn, plain = engine.generate([request, Request([5, 6], 4, 1, WARM)])
    expected = plain_log_probs(engine.policy.model, [5, 6, 7, *drawn.ids], 0.7)[2:-1].detach()
    ids, log_probs = torch.stack([torch.from_numpy(top) for top in drawn.top], 1)
    torch.testing.assert_close(log_probs, expected.topk(24).values, atol=1e-3, rtol=0)
    torch.testing.assert_close(log_probs, expected.gather(1, ids.long()), atol=1e-3, rtol=0)
    assert not plain.top
