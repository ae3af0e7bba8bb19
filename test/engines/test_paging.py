"""Rows that do not fit at their whole length get pages as they grow, and pause when there are none."""

import random

import numpy as np
import pytest
import torch
from engines.test_local import WARM, count_inputs, gap
from flash import use_stand_ins
from hypothesis import given, settings
from hypothesis import strategies as st
from shrunken import shrunken_model
from simulated import Replayed
from tiny import VOCABULARY, tiny_model, tiny_policy

from rlkit import LocalEngine, Policy
from rlkit.engines import Request
from rlkit.engines.local import room, tree_decoder


def long_requests(seed=0, count=9):
    rng = random.Random(seed)
    prompts = [rng.choices(range(VOCABULARY), k=k) for k in (1, 3, 7)]
    return [Request(rng.choice(prompts), rng.randint(1, 40), i, WARM, continues=i % 2 == 0) for i in range(count)]


def small_engine(policy, tokens, graphs=False):
    """With room for so many tokens, and for the recurrent states of six rows."""
    decoder = LocalEngine(policy).decoder
    engine = LocalEngine(policy, (tokens + 6 * decoder._row_size) * decoder._token_bytes * 3 // 2)
    if graphs:
        own = engine.decoder
        budget = own.capacity * own._token_bytes * 3 // 2
        engine.decoder = tree_decoder.TreeDecoder(engine.snapshot, own.shape, budget, own.max_rows, graphs=True)
    return engine


def run(engine, asked):
    """The generations, the requests that were ever paused, and the count of rows at each step."""
    done, paused, rows, decoder = {}, set(), [], engine.decoder
    for request in asked:
        engine.add(request)
    while len(done) < len(asked):
        finished = engine.step()
        done.update(finished)
        paused.update(decoder._paused)
        rows.append(len(decoder.rows.owners) + len(finished))
        assert decoder.rows.nbytes + decoder.prefixes.nbytes <= decoder.capacity * decoder._token_bytes
    return [done[request] for request in asked], paused, rows


def use_graphs(monkeypatch):
    monkeypatch.setattr(tree_decoder, "Graph", Replayed)
    monkeypatch.setattr(tree_decoder, "_STEPS_PER_WAIT", 3)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)


@pytest.fixture(scope="module")
def policy():
    return tiny_policy("gemma3_text")


@settings(max_examples=4)
@given(st.integers(0, 99), st.integers(64, 200), st.sampled_from([3, 4, 8]), st.booleans())
def test_any_budget_and_page_size_gives_the_same_tokens(policy, seed, tokens, page, graphs):
    asked = long_requests(seed, 6)
    expected = LocalEngine(policy).generate(asked)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(room, "PAGE", page)
        use_graphs(monkeypatch)
        got = run(small_engine(policy, tokens, graphs), asked)[0]
    assert [generation.ids for generation in got] == [generation.ids for generation in expected]


@pytest.mark.slow
@pytest.mark.parametrize("gpu_branches", [False, True])
@pytest.mark.parametrize("kind", ["gpt_oss", "gemma4_text", "llama4_text", "deepseek_v4", "qwen3_5_text"])
def test_paused_rows_go_on_as_if_they_had_not_stopped(kind, gpu_branches, monkeypatch):
    policy, asked = Policy(shrunken_model(kind)), [Request([3, 4 + i % 2, 5], 14 + 2 * i, i, WARM) for i in range(6)]
    expected = LocalEngine(policy).generate(asked)
    monkeypatch.setattr(room, "PAGE", 4)
    if gpu_branches:
        use_graphs(monkeypatch)
        use_stand_ins(monkeypatch)
    got, paused, _ = run(small_engine(policy, 56, gpu_branches), asked)
    assert paused
    assert max(gap(policy.model, *pair) for pair in zip(asked, got, strict=True)) < 1e-4
    for own, other in zip(got, expected, strict=True):
        assert own.ids == other.ids
        if other.experts:
            assert np.array_equal(*(np.sort(np.concatenate(x.experts)) for x in (own, other)))


def test_an_aborted_row_that_was_paused_starts_anew_when_added_again(policy, monkeypatch):
    monkeypatch.setattr(room, "PAGE", 4)
    engine, asked = small_engine(policy, 40), [Request([3, 4], 20, i, WARM) for i in range(4)]
    for request in asked:
        engine.add(request)
    while not engine.decoder._paused:
        engine.step()
    for request in asked:
        engine.abort(request)
    engine.rest()
    assert not engine.decoder._paused
    assert [g.ids for g in engine.generate(asked)] == [g.ids for g in LocalEngine(policy).generate(asked)]


def test_with_graphs_only_small_stores_stay_through_an_update(policy, monkeypatch):
    use_graphs(monkeypatch)
    engine = small_engine(policy, 200, graphs=True)
    for count, stay in ((1, True), (16, False)):
        engine.generate([Request([3, 4], 4, i, WARM) for i in range(count)])
        engine.rest()
        assert bool(engine.decoder.rows.nbytes) == bool(engine.decoder._graphs) == stay


@pytest.mark.slow
def test_ragged_rows_decode_at_least_four_times_as_many_at_once(monkeypatch):
    """Lengths up to 8,192 with a mean of 1,500, in room for 90,000 tokens. All of that, and the page, over 16."""
    monkeypatch.setattr(room, "PAGE", room.PAGE // 16)
    rng, engine = random.Random(0), small_engine(Policy(tiny_model(num_hidden_layers=1)), 90_000 // 16)
    lengths = {Request([3, 4, i // 8], 512, i, WARM): min(1 + int(rng.expovariate(1 / 94)), 512) for i in range(256)}
    monkeypatch.setattr(engine, "stop_reason", lambda request, ids: "stop" * (len(ids) >= lengths[request]))
    read = count_inputs(engine)
    got, _, rows = run(engine, list(lengths))
    assert [len(generation.ids) for generation in got] == list(lengths.values())
    assert np.average(rows, weights=rows) >= 4 * (90_000 // 8192)
    assert sum(read) < 1.1 * sum(lengths.values())
