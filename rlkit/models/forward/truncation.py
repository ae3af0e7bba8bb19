"""Which tokens top-k and top-p keep. The sampler and the learner share this."""

from __future__ import annotations

import torch
from torch import Tensor


def least_kept(weights: Tensor, top_p: Tensor, top_k: Tensor, width: int) -> Tensor:
    """The smallest weight that survives top-k and then top-p. Tokens that tie with it survive too.

    Args:
        weights: ``[rows, vocabulary]``, probabilities up to a factor.
        top_p: ``[rows, 1]``; 1 does not cut.
        top_k: ``[rows, 1]``; infinity does not cut.
        width: No row keeps more tokens.
    """
    total = weights.sum(1, keepdim=True)
    # Sorting a vocabulary takes longer on a CPU than the model does, and the nucleus is usually small.
    for size in (1024, width) if weights.is_cpu and width > 1024 else (width,):
        top = weights.topk(size).values
        ranked = torch.arange(size, device=top.device) < top_k
        ends = (top * ranked).cumsum(1)
        wanted = top_p * torch.where(top_k <= size, ends[:, -1:], total)
        if size == width or ((top_k <= size) | (top_k.isinf() & ((ends[:, -1:] >= wanted) | (top_p == 1)))).all():
            break
    kept = ranked & ((ends - top < wanted) | (top_p == 1))
    least = top.gather(1, (kept.sum(1, keepdim=True) - 1).clamp(min=0))
    return least * ((top_p < 1) | top_k.isfinite())


def cuts(sampling: Tensor) -> bool:
    """Whether any row of ``[rows, 3]`` (temperature, top-p, top-k) cuts its distribution."""
    return bool(((sampling[:, 1] < 1) | sampling[:, 2].isfinite()).any())


@torch.no_grad()
def kept_tokens(logits: Tensor, sampling: Tensor) -> Tensor:
    """``[rows, vocabulary]``: the tokens that could be drawn under each row of ``sampling``."""
    temperature, top_p, top_k = sampling.T[:, :, None]
    weights = (logits - logits.amax(1, keepdim=True)).div_(temperature).exp_()
    return weights >= least_kept(weights, top_p, top_k, int(top_k.max().clamp(max=weights.shape[1])))
