"""Models with recurrent layers in the local engine, and on the GPU's paths. The oracle is plain ``transformers``."""

import random

import pytest
import torch
from engines.test_local import WARM, count_inputs, gap, requests, worst_gap
from shrunken import shrunken_model
from tiny import VOCABULARY, gradient, plain_scores, ragged_batch, relative_error, tiny_policy
from torch.fx.experimental.proxy_tensor import make_fx

from rlkit import LocalEngine, Policy
from rlkit.engines import Request, Sampling
from rlkit.engines.local import tree_decoder
from rlkit.engines.local.decode_step import Inputs
from rlkit.errors import InputError
from rlkit.models.forward import recurrent_operations, tree_recurrence


@pytest.fixture(scope="module")
def policy():
    return tiny_policy("qwen3_5_text")


def ids(seed, count):
    return random.Random(seed).choices(range(VOCABULARY), k=count)


def test_a_state_is_kept_where_prompts_part(policy):
    engine, system = LocalEngine(policy), ids(0, 140)
    read = count_inputs(engine)
    for seeds, most in [((1, 2), 170), ((3,), 30)]:
        read.clear()
        assert worst_gap(engine, [Request(system + ids(seed, 9), 2, seed, WARM) for seed in seeds]) < 2e-4
        assert sum(read) < most

    # As when a chat template drops the reasoning: no turn extends the one before, to the token.
    prompt = ids(4, 140)
    for turn, most in enumerate([150, 160, 40]):
        read.clear()
        assert worst_gap(engine, [Request([*prompt, 1, 2, 3], 2, turn, WARM, continues=True)]) < 2e-4
        assert sum(read) < most
        prompt += [9, *ids(turn, 8)]


def test_prompts_with_and_without_a_cached_state_are_read_together(policy):
    engine, prompt = LocalEngine(policy), ids(0, 20)
    engine.generate([Request(prompt, 2, 0, WARM)])
    prompts = [prompt + ids(1, 3), prompt, prompt[:9], [*prompt[:9], 0, 1], [*prompt[:9], 255, 1]]
    assert worst_gap(engine, [Request(p, 3, 0, WARM) for p in prompts]) < 2e-4


def test_states_count_against_the_memory_budget(policy):
    with pytest.raises(InputError, match="memory_budget"):
        LocalEngine(policy, memory_budget=20_000).add(Request([1, 2], 2, 0, WARM))
    engine, asked = LocalEngine(policy, memory_budget=120_000), requests(continues=True)[:6]
    for request in asked:
        engine.add(request)
    done, decoder = {}, engine.decoder
    while len(done) < len(asked):
        done.update(engine.step())
        held = [*decoder.states._data.values(), decoder.rows, decoder.prefixes]
        assert sum(x.nbytes for x in held) <= 80_000
    assert max(gap(policy.model, request, done[request]) for request in asked) < 2e-4


class Recorded:
    """As a CUDA graph: after a first run, only the recorded operations run, and none may read a value to the host."""

    def __init__(self, step, inputs, pool):
        self.inputs = inputs
        step(inputs)
        self._replay = make_fx(lambda *tensors: step(Inputs(*tensors)))(*inputs)

    def __call__(self, _):
        return self._replay(*self.inputs)


@pytest.mark.slow
def test_a_recorded_step_decodes_past_a_stop_and_keeps_the_state_before_it(policy, monkeypatch):
    monkeypatch.setattr(tree_decoder, "Graph", Recorded)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    engine = LocalEngine(policy)
    engine.decoder = tree_decoder.TreeDecoder(engine.snapshot, policy.backbone.cache_shape, 10**8, 8, graphs=True)
    engine.stop_reason = lambda request, drawn: "stop" if len(drawn) == 21 + request.seed else ""
    read, prompts = count_inputs(engine), [ids(0, 30)] * 5
    for turn in range(2):
        read.clear()
        asked = [Request(p, 40, seed, Sampling(0.7), continues=True) for seed, p in enumerate(prompts)]
        drawn = engine.generate(asked)
        assert max(gap(policy.model, *pair) for pair in zip(asked, drawn, strict=True)) < 2e-4
        assert read[0] == (10 if turn else 29)
        prompts = [[*p, *g.ids, 7, 8] for p, g in zip(prompts, drawn, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5_text", "nemotron_h"])
def test_the_functions_that_take_gpu_kernels_are_called_rightly(kind, monkeypatch):
    monkeypatch.setattr(recurrent_operations, "takes_stock", lambda work: True)
    monkeypatch.setattr(tree_recurrence, "_WORTH_A_STATE", 2)
    policy, batch = Policy(shrunken_model(kind)), ragged_batch(groups=2, size=3)
    got, expected = policy(batch).log_prob, plain_scores(policy.model, batch)[0]
    assert policy.backbone.fast
    assert relative_error(gradient(policy, got.sum()), gradient(policy, expected.sum())) < 1e-4
    assert worst_gap(LocalEngine(policy), [Request(ids(0, 20) + ids(n, n), 3, n, WARM) for n in (2, 7)]) < 1e-4
