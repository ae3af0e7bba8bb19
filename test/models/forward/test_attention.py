"""Sinks, chunks, sparse attention and unusual keys: on a GPU's branches, and past the length that the probe reads."""

import numpy as np
import pytest
import torch
import transformers
from engines.test_local import requests, worst_gap
from flash import use_stand_ins
from shrunken import shrunken_config, shrunken_model
from tiny import gradient, plain_scores, ragged_batch, relative_error, tiny_model, tiny_tokenizer

from rlkit import LocalEngine, Policy
from rlkit.engines.local import row_paths
from rlkit.models.forward import path_attention, probe
from rlkit.models.forward.attention import Layer
from rlkit.models.forward.tree import PrefixTree
from rlkit.models.forward.tree_attention import TreeAttention

CPU = torch.device("cpu")


def by_definition(q, k, v, tree, layer):
    """A query at a time, over its ancestors. Tensors are ``[heads, tokens, size]``."""
    outputs, repeats = [], len(q) // len(k)
    for number, node in enumerate(tree.queries):
        row, position = np.argwhere(tree.index == node)[0]
        first = position - position % layer.chunk if layer.chunk else max(position + 1 - (layer.window or 999), 0)
        keys, values = (x[:, tree.index[row, first : position + 1]].repeat_interleave(repeats, 0) for x in (k, v))
        scores = torch.cat([layer.scale * (keys @ q[:, number, :, None])[..., 0], layer.sinks[:, None]], 1)
        outputs.append((scores.softmax(1)[:, None, :-1] @ values)[:, 0])
    return torch.stack(outputs)


@pytest.mark.parametrize("gpu_branch", [False, True])
@pytest.mark.parametrize(("window", "chunk", "size"), [(None, None, 8), (3, None, 16), (None, 4, 4), (1, None, 8)])
def test_attention_and_its_gradients_follow_the_definition(window, chunk, size, gpu_branch, monkeypatch):
    calls, rng = use_stand_ins(monkeypatch) if gpu_branch else [], np.random.default_rng(size)
    monkeypatch.setattr(path_attention, "_COPIED_KEYS", 20)
    torch.manual_seed(0)
    rows = [np.concatenate([[5] * 5, rng.integers(2, size=rng.integers(1, 9))]) for _ in range(6)]
    tree = PrefixTree(rows, [3] * 6)
    shapes = (4, len(tree.queries), 8), (2, len(tree.positions), 8), (2, len(tree.positions), size), (4,)
    q, k, v, sinks = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    layer = Layer(0, 0.4, window, None, chunk, sinks)
    got = TreeAttention(tree, CPU, torch.float32)(q[None], k[None], v[None], layer)[0]
    expected, grad = by_definition(q, k, v, tree, layer), torch.randn_like(got)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs, grad) for x in (got, expected)))
    assert bool(calls) == gpu_branch


def test_on_a_gpu_a_shared_prefix_is_not_held_for_each_row(monkeypatch):
    calls = use_stand_ins(monkeypatch)
    monkeypatch.setattr(path_attention, "_COPIED_KEYS", 500)
    tree, saved = PrefixTree([np.array([1] * 200 + [2 + row]) for row in range(30)]), []
    q, k, v = (torch.randn(1, 1, 230, 8, requires_grad=True) for _ in range(3))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        TreeAttention(tree, CPU, torch.float32)(q, k, v, Layer(0, 1.0, None, None))
    assert max(calls) <= 500 and sum(saved) < 5 * q.numel()


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_moe"])
def test_decoding_by_the_gpus_kernel_without_graphs(kind, monkeypatch):
    engine, calls = LocalEngine(Policy(tiny_model(kind))), use_stand_ins(monkeypatch)
    assert worst_gap(engine, requests()[::3]) < 1e-4
    assert len(calls) > 10


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma4_text", "llama4_text", "deepseek_v3", "mimo_v2_flash"])
def test_models_on_the_gpus_branches(kind, monkeypatch):
    model, batch, calls = shrunken_model(kind), ragged_batch(groups=2, size=2), use_stand_ins(monkeypatch)
    got, expected = (policy := Policy(model))(batch).log_prob, plain_scores(model, batch)[0]
    assert relative_error(gradient(model, got.sum()), gradient(model, expected.sum())) < 1e-4
    assert worst_gap(LocalEngine(policy), requests()[::3]) < 1e-4
    assert calls


@pytest.mark.slow
def test_sparse_attention_decodes_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(row_paths, "_GATHERED_TOKENS", 40)
    engine = LocalEngine(Policy(shrunken_model("deepseek_v4")))
    assert worst_gap(engine, requests()[::2]) < 1e-4


@pytest.mark.parametrize("left_out", [None, "chunks", "positions"])
def test_the_probe_sees_what_only_starts_after_thousands_of_tokens(left_out, monkeypatch):
    model = shrunken_model("llama4_text", attention_chunk_size=8192, floor_scale=8192)
    if left_out == "chunks":
        monkeypatch.setattr(Layer, "within", lambda layer, _: layer._replace(chunk=None))
    if left_out == "positions":
        monkeypatch.setattr(probe, "with_paths", lambda _: None)
    assert Policy(model).backbone.fast == (left_out is None)
    assert model.config.attention_chunk_size == model.model.layers[3].self_attn.floor_scale == 8192


@pytest.mark.slow
def test_llama_4s_checkpoint_with_a_vision_tower(tmp_path):
    torch.manual_seed(0)
    config = shrunken_config("llama4")
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    policy, batch = Policy.from_pretrained(tmp_path, device="cpu", dtype="float32"), ragged_batch(groups=2, size=2)
    assert type(policy.model).__name__ == "Llama4ForConditionalGeneration" and policy.backbone.takes_trunks
    got, expected = policy(batch).log_prob, plain_scores(policy.model, batch)[0]
    assert relative_error(gradient(policy, got.sum()), gradient(policy, expected.sum())) < 1e-4
    assert worst_gap(LocalEngine(policy), requests()[::3]) < 1e-4
