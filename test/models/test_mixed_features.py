"""Pictures, recurrent states, experts, pre-emption and weight updates in one run, against plain ``transformers``."""

import copy
import itertools
import random

import pytest
import torch
from engines.test_local import WARM, gap, perturb
from engines.test_paging import use_graphs
from models.vision.test_pictures_in_models import in_passes
from shrunken import shrunken_model
from tiny import gradient, relative_error
from tiny_vision import noise, plain_picture_log_probs, prompt_of, tiny_vision_model

from rlkit import LocalEngine, LoRA, Policy, Task
from rlkit.data import from_rows
from rlkit.engines import Request, Sampling
from rlkit.engines.local import prefix_cache, room, state_slots
from rlkit.episodes import Call, Trace, to_rows
from rlkit.models.forward import recurrent_operations

pytestmark = pytest.mark.slow
STOPS_EARLY = Sampling(ignore_eos=True, stop_token_ids=range(3, 9))


def hybrid_mixture_with_pictures(lora):
    model, processor = tiny_vision_model("qwen3_5_moe")
    for name, weight in model.named_parameters():
        if name.endswith(("A_log", "dt_bias")):  # A slow decay, so that a state holds the whole row.
            weight.detach().normal_(-1.0, 0.3)
    # It never samples a placeholder, for which plain transformers would want a picture.
    model.lm_head.bias = torch.nn.Parameter(-30.0 * (torch.arange(model.lm_head.out_features) >= 259))
    policy = Policy(LoRA(2).add_to(model, train_vision=True) if lora else model, processor)
    perturb(policy)
    return policy


def episodes(policy, rng, graphs):
    """Of three turns each, in so little memory that rows are pre-empted. Now and then the prefix cache is lost."""
    engine, running, paused = LocalEngine(policy), {}, set()
    if graphs:
        engine.decoder = type(engine.decoder)(engine.snapshot, engine.decoder.shape, 2**26, 256, graphs=True)
    engine.decoder.capacity, engine.decoder._row_size = 170, 0
    shown = [prompt_of(policy, "Look at ", noise(i, 16 + 8 * i, 32 - 16 * (i % 2)), "?") for i in range(2)]

    def ask(calls, ids, media):
        media = policy.processor.media(ids, [medium.data for medium in media])
        request = Request(ids, rng.randint(12, 24), rng.getrandbits(60), STOPS_EARLY, continues=True, media=media)
        running[request] = calls
        engine.add(request)

    traces = [Trace(Task(0, ""), episode, [], reward=0.0) for episode in range(8)]
    for trace in traces:
        ask(trace.calls, *[*shown, ([31], ()), ([31, 32], ())][trace.episode // 2])
    while running:
        if rng.random() < 0.05:
            policy.mark_updated()
        for request, generation in engine.step():
            (calls := running.pop(request)).append(Call(request.input, generation))
            if len(calls) < 3:
                ids, media = rng.choice([*shown, ([], ()), ([40], ())])
                ask(calls, [*request.prompt, *generation.ids, *ids], [*request.media, *media])
        paused.update(engine.decoder._paused)
    assert any(request.media for request in paused)
    return from_rows([row | {"temperature": 1.0} for trace in traces for row in to_rows(trace)])


@pytest.mark.parametrize("as_on_a_gpu", [False, True], ids=["plain steps", "graphs, LoRA and checkpointing"])
def test_a_hybrid_mixture_with_pictures_samples_and_learns_as_plain_transformers(as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(room, "PAGE", 4)
    monkeypatch.setattr(prefix_cache, "_FORK_STEP", 4)
    monkeypatch.setattr(recurrent_operations, "CHUNK", 8)
    monkeypatch.setitem(state_slots._WINDOW, "cpu", 7)
    if as_on_a_gpu:
        pytest.importorskip("peft")
        use_graphs(monkeypatch)
    policy = hybrid_mixture_with_pictures(lora=as_on_a_gpu)
    batch = episodes(policy, random.Random(0), graphs=as_on_a_gpu)
    assert batch["tokens", "experts"][:, 0].all() and batch["tokens", "turn"].max() == 3

    expected = plain_picture_log_probs(policy, batch)
    weights = torch.randn(expected.shape)
    expected_gradient = gradient(policy, (expected * weights).sum())
    torch.testing.assert_close(batch["tokens", "engine_log_prob"], expected, atol=1e-4, rtol=0)
    if as_on_a_gpu:
        policy.model.gradient_checkpointing_enable()
    for token_budget in (30, 10_000):
        got, got_gradient = in_passes(policy, batch, weights, token_budget)
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
        assert relative_error(got_gradient, expected_gradient) < 1e-4


@torch.no_grad()
@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "nemotron_h"])
def test_through_an_update_a_running_row_keeps_its_state_and_no_new_row_reads_it(kind):
    policy = Policy(shrunken_model(kind))
    engine, old, running = LocalEngine(policy), copy.deepcopy(policy.model), Request(range(3, 12), 6, 0, WARM, True)
    engine.add(running)
    done = dict(engine.step() + engine.step())
    perturb(policy)
    engine.add(later := Request(running.prompt, 6, 1, WARM))
    while len(done) < 2:
        done.update(engine.step())
    ids = done[running].ids
    following = Request([*running.prompt, *ids, 5], 3, 2, WARM)
    assert gap(policy.model, later, done[later]) < 1e-4
    assert gap(policy.model, following, engine.generate([following])[0]) < 1e-4

    output, expected = old(input_ids=torch.tensor([[*running.prompt, ids[0]]]), use_cache=True), []
    (cache,) = ({name: x} for name, x in output.items() if hasattr(x, "get_seq_length"))
    for token, drawn in itertools.pairwise(ids[1:]):
        logits = policy.model(input_ids=torch.tensor([[token]]), use_cache=True, **cache).logits[0, -1]
        expected.append(float((logits / WARM.temperature).log_softmax(0)[drawn]))
    assert done[running].log_probs[2:] == pytest.approx(expected, abs=1e-4)
