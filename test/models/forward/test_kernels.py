import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from rlkit.engines.local import decode_step
from rlkit.models.forward import kernels


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_linear_equals_the_public_one(dtype):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(2, 5, 24).to(dtype), torch.randn(24, 40).to(dtype).T, torch.randn(40).to(dtype)
    for given in (weight, kernels.pack(weight, dtype)):
        torch.testing.assert_close(kernels.linear(x, given, bias), F.linear(x, weight, bias))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("biased", [False, True])
def test_gated_linear_equals_the_public_operations(dtype, biased, device):
    torch.manual_seed(0)
    x, gate, up = (torch.randn(shape, device=device).to(dtype) / 2 for shape in ((1, 5, 24), (40, 24), (40, 24)))
    gate_bias, up_bias = torch.randn(2, 40, device=device).to(dtype) if biased else (None, None)
    expected = F.silu(F.linear(x, gate, gate_bias)) * F.linear(x, up, up_bias)
    tolerance = {"atol": 0.03, "rtol": 0.03} if dtype == torch.bfloat16 else {}
    for first, second in ((gate, up), (kernels.pack(gate, dtype), kernels.pack(up, dtype))):
        torch.testing.assert_close(kernels.gated_linear(x, first, gate_bias, second, up_bias), expected, **tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "left", "right"), [(7, 5, 3), (1, 5, 3), (7, 1, 3), (7, 5, 1), (0, 5, 3)])
def test_outer_equals_the_public_product(dtype, rows, left, right, device):
    torch.manual_seed(0)
    a, b = (torch.randn(rows, 2 * size, device=device).to(dtype)[:, :size] for size in (left, right))
    for first, second in ((a, b), (a.contiguous(), b.contiguous()), (a.T.contiguous().T, b.T.contiguous().T)):
        torch.testing.assert_close(kernels.outer(first, second), a.T @ b)


@pytest.mark.parametrize(("causal", "keys"), [(True, 7), (False, 7), (False, 3)])
@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_cpu_attention_equals_the_public_one(causal, keys, kv_heads):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, *shape, 8, requires_grad=True) for shape in ((4, 7), *[(kv_heads, keys)] * 2))
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=0.3, enable_gqa=True)
    grad = torch.randn_like(expected)
    with torch.no_grad():
        out, lse = kernels.flash_cpu(q, k, v, 0.3, causal)
        grads = kernels.flash_cpu_backward(grad, q, k, v, out, lse, 0.3, causal)
    hidden = torch.full((7, 7), -torch.inf).triu(1) if causal else 0
    scores = 0.3 * q @ k.repeat_interleave(4 // kv_heads, 1).mT + hidden
    torch.testing.assert_close((out, lse), (expected, scores.logsumexp(-1)))
    torch.testing.assert_close(grads, torch.autograd.grad(expected, (q, k, v), grad))


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 4])
def test_cuda_attention_equals_the_public_one(window):
    torch.manual_seed(0)
    q, k, v = (torch.randn(n, heads, 16, device="cuda").bfloat16() for n, heads in ((8, 4), (20, 2), (20, 2)))
    starts = torch.tensor([[0, 3, 8], [0, 9, 20]], dtype=torch.int32, device="cuda")
    out, lse = kernels.flash_cuda(q, k, v, 0.3, *starts, (5, 11), causal=True, window=window)
    grad = torch.randn_like(out)
    grads = kernels.flash_cuda_backward(grad, q, k, v, out, lse, 0.3, *starts, (5, 11), window)
    distance = (torch.arange(6, 11)[:, None] - torch.arange(11)).cuda()
    second = [x.float().transpose(0, 1).requires_grad_() for x in (q[3:], k[9:], v[9:])]
    visible = (distance >= 0) & (distance < (window or 99))
    expected = F.scaled_dot_product_attention(*second, attn_mask=visible, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(out[3:].float(), expected.transpose(0, 1), atol=0.02, rtol=0.02)
    for got, wanted in zip(grads, torch.autograd.grad(expected, second, grad[3:].transpose(0, 1).float()), strict=True):
        torch.testing.assert_close(got[-wanted.shape[1] :].float(), wanted.transpose(0, 1), atol=0.05, rtol=0.05)


def test_cuda_attention_is_called_as_the_operators_are_declared():
    q, k = torch.empty(8, 4, 16, device="meta").bfloat16(), torch.empty(20, 2, 16, device="meta").bfloat16()
    spans = *torch.empty(2, 3, dtype=torch.int32, device="meta"), (5, 11)
    out, lse = kernels.flash_cuda(q, k, k, 0.3, *spans, causal=True, window=4)
    grads = kernels.flash_cuda_backward(out, q, k, k, out, lse, 0.3, *spans, 4)
    assert [x.numel() for x in (out, *grads)] == [x.numel() for x in (q, q, k, k)]


def test_nothing_compiles_while_another_thread_captures_a_graph(monkeypatch):
    events, large = [], mock.Mock(is_cuda=True, numel=lambda: 2**30)
    monkeypatch.setattr(torch, "cuda", mock.MagicMock())
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    learner = threading.Thread(target=kernels.fused_on_gpu(lambda _: events.append("compiled")), args=[large])
    torch.cuda.CUDAGraph().capture_begin = lambda *_, **__: (learner.start(), learner.join(0.2))
    torch.cuda.CUDAGraph().capture_end = lambda: events.append("captured")
    decode_step.Graph(lambda _: None, mock.Mock(), (0, 0))
    learner.join()
    assert events == ["captured", "compiled"]
