"""Every causal architecture in the installed ``transformers``, shrunken, against its own plain forward pass.

With ``RLKIT_WRITE_DOCS=1`` this rewrites the table of paths in docs/models.md. Otherwise it checks that table.
"""

import os
import re
from pathlib import Path

import pytest
import torch
import transformers
from engines.test_local import WARM
from models.forward.test_routing import sampled
from shrunken import ARCHITECTURES, shrunken_model
from tiny import gradient, plain_log_probs, plain_scores, ragged_batch, relative_error

from rlkit import InputError, LocalEngine, Policy
from rlkit.engines import Request

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
TABLE = re.compile(r"(?s)(?<=<!-- paths -->\n).*(?=<!-- end -->)")
PATHS = {
    "fast": "shared prefixes in training and sampling",
    "fast in training": "shared prefixes in training; sampling as on the plain path",
    "plain, padded": "prompts are sampled together, padded on the left",
    "plain, staggered": "padding changes the result, so longer prompts read on while shorter ones sample",
    "plain, no cache": "the model has no cache that gives its own results, so each step reads the whole row",
    "refused": "not causal",
}


@pytest.fixture(scope="module")
def found():
    paths = {}
    yield paths
    if os.environ.get("RLKIT_WRITE_DOCS") and len(paths) > len(ARCHITECTURES) // 2:
        lines = [f"With `transformers` {transformers.__version__}:\n", "| path | meaning | count | `model_type` |"]
        lines.append("| --- | --- | --- | --- |")
        for path, meaning in PATHS.items():
            if kinds := [f"`{kind}`" for kind in sorted(paths) if paths[kind] == path]:
                lines.append(f"| {path} | {meaning} | {len(kinds)} | {', '.join(kinds)} |")
        PAGE.write_text(TABLE.sub("\n".join(lines) + "\n", PAGE.read_text()))


def documented_path(kind):
    """``None`` for another version of ``transformers``, whose models may differ."""
    table = TABLE.search(PAGE.read_text())[0]
    if os.environ.get("RLKIT_WRITE_DOCS") or f"`transformers` {transformers.__version__}:" not in table:
        return None
    return next((line.split("|")[1].strip() for line in table.splitlines() if f"`{kind}`" in line), None)


def path_of(engine):
    if engine.snapshot.fast:
        return "fast"
    if engine.policy.backbone.fast:
        return "fast in training"
    method = engine.decoder.method
    return "plain, padded" if method.pads else "plain, staggered" if method.caches else "plain, no cache"


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_samples_log_probs_and_gradients_are_those_of_the_plain_model(kind, found):
    model, ids = shrunken_model(kind), list(range(3, 20))
    with torch.no_grad():
        is_causal = torch.allclose(plain_log_probs(model, ids)[:9], plain_log_probs(model, ids[:9]), atol=1e-3)
    if not is_causal:
        with pytest.raises(InputError, match="not causal"):
            Policy(model)
        found[kind] = "refused"
        return

    policy, batch = Policy(model), ragged_batch(groups=2, size=2)
    got, expected = policy(batch).log_prob, plain_scores(model, batch)[0]
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    assert relative_error(gradient(model, got.sum()), gradient(model, expected.sum())) < 1e-4

    engine = LocalEngine(policy)
    asked = [Request(ids[:length], 12 - seed, seed, WARM) for seed, length in enumerate([2, 9, 9, 13])]
    drawn = sampled(engine, asked)
    assert drawn["tokens", "sampled"].sum(1).tolist() == [request.max_tokens for request in asked]
    with torch.no_grad():
        expected = plain_scores(model, drawn)[0]
    torch.testing.assert_close(drawn["tokens", "engine_log_prob"], expected, atol=1e-4, rtol=0)
    if policy.backbone.routers:  # With routing replay.
        torch.testing.assert_close(policy.log_probs(drawn), expected, atol=1e-4, rtol=0)
    found[kind] = path_of(engine)
    assert documented_path(kind) in (None, found[kind]), "Run this file with RLKIT_WRITE_DOCS=1."
