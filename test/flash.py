"""Stand-ins for a GPU's flash kernels, so that the code around them runs on a CPU."""

import itertools

import torch

from rlkit.models.forward import kernels


def use_stand_ins(monkeypatch):
    """Returns a list that gets the count of keys in each forward call."""
    calls = []

    def counted(q, k, *args, **options):
        calls.append(len(k))
        return forward(q, k, *args, **options)

    monkeypatch.setattr(kernels, "has_flash_cuda", lambda device, dtype, size: size % 8 == 0)
    monkeypatch.setattr(kernels, "flash_cuda", counted)
    monkeypatch.setattr(kernels, "flash_cuda_backward", backward)
    return calls


def forward(q, k, v, scale, q_starts, k_starts, longest, *, causal=False, window=None, k_used=None):
    assert k.shape == v.shape and q_starts.dtype == k_starts.dtype == torch.int32
    assert (q_starts[-1], k_starts[-1]) == (len(q), len(k))
    used = k_starts.diff() if k_used is None else k_used
    assert longest[0] >= q_starts.diff().max() and longest[1] >= used.max()
    outs, lses, repeats = [], [], q.shape[1] // k.shape[1]
    for (a, b), c, count in zip(itertools.pairwise(q_starts.tolist()), k_starts.tolist(), used.tolist(), strict=False):
        keys, values = (x[c : c + count].float().repeat_interleave(repeats, 1).transpose(0, 1) for x in (k, v))
        scores = scale * q[a:b].float().transpose(0, 1) @ keys.mT
        if causal:
            distance = torch.arange(count - (b - a), count)[:, None] - torch.arange(count)
            scores = scores.masked_fill((distance < 0) | (distance >= (window or count)), -torch.inf)
        outs.append((scores.softmax(-1) @ values).transpose(0, 1))
        lses.append(scores.logsumexp(-1) if count else torch.full(scores.shape[:2], torch.inf))  # As the kernel does.
    return torch.cat(outs).to(q.dtype), torch.cat(lses, 1)


@torch.enable_grad()
def backward(grad, q, k, v, out, lse, scale, q_starts, k_starts, longest, window):
    """As the kernel, it trusts the ``out`` and ``lse`` that it is given."""
    inputs = [x.detach().float().requires_grad_() for x in (q, k, v)]
    own, own_lse = forward(*inputs, scale, q_starts, k_starts, longest, causal=True, window=window)
    shares = ((own_lse - lse).exp().T[:, :, None] * (own - out.detach())).mul(grad).sum()
    return tuple(x.to(q.dtype) for x in torch.autograd.grad(shares, inputs))
