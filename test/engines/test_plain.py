"""The local engine on the plain path."""

import pytest
from engines.test_local import WARM, count_inputs, gap, perturb
from shrunken import shrunken_model
from tiny import tiny_policy

from rlkit import InputError, LocalEngine, Policy
from rlkit.engines import Request
from rlkit.engines.local.cohort import Method


@pytest.mark.parametrize("pads, caches, steps", [(True, True, 6), (False, True, 10), (False, False, 10)])
def test_prompts_of_different_lengths_run_together_a_token_at_a_time(pads, caches, steps):
    engine = LocalEngine(tiny_policy("bloom"))
    assert engine.decoder.method == Method(pads=True, caches=True)
    engine.decoder.method = Method(pads, caches)
    asked = [Request([4, 0, 6, 7, 8][:length], 6, length, WARM) for length in (1, 3, 5)]
    read, dropped, done = count_inputs(engine), Request([9, 9], 6, 0, WARM), {}
    for request in [dropped, *asked]:
        engine.add(request)
    assert not engine.step()
    engine.abort(dropped)
    while len(done) < len(asked):
        done.update(engine.step())
    assert len(read) == steps and max(gap(engine.policy.model, r, done[r]) for r in asked) < 1e-4


def test_a_request_outlives_an_update_and_a_later_one_has_the_new_weights():
    engine, done = LocalEngine(tiny_policy("bloom")), {}
    engine.add(running := Request([4, 5], 4, 0, WARM))
    engine.step()
    perturb(engine.policy)
    engine.add(later := Request([4, 5, 6], 4, 1, WARM))
    while len(done) < 2:
        done.update(engine.step())
    assert done[running].versions == [0, 1, 1, 1] and gap(engine.policy.model, later, done[later]) < 1e-4


def test_padding_never_carries_a_row_past_the_context():
    engine = LocalEngine(Policy(shrunken_model("gpt_neo", max_position_embeddings=16)))
    asked = [Request([4] * 14, 2, 0, WARM), Request([5], 15, 1, WARM)]
    assert max(gap(engine.policy.model, *pair) for pair in zip(asked, engine.generate(asked), strict=True)) < 1e-4


def test_a_model_that_sees_ahead_is_refused():
    with pytest.raises(InputError, match="not causal"):
        Policy(shrunken_model("bert", is_decoder=False))
