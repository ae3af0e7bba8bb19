"""The load-balancing loss of a mixture of experts."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.errors import InputError
from rlkit.models.forward.backbone import States


def experts_per_token(model: Any) -> int:
    """How many experts the router of a ``transformers`` model picks."""
    config = model.config.get_text_config()
    if not (getattr(config, "num_experts_per_tok", None) and hasattr(config, "output_router_logits")):
        raise InputError(
            f"router_aux_loss_coef needs a mixture of experts with router logits, not {config.model_type}."
        )
    return config.num_experts_per_tok


def router_losses(states: States, batch: TensorDict, top_k: int) -> Tensor:
    """``[N, T]``. Its mean over an episode's sampled tokens is the Switch loss of that episode, averaged over layers.

    That loss is ``experts * sum(load * mean probability)``. The load is that of the episode and not of the pass, so
    neither its neighbours nor a shared prefix can change it.
    """
    sampled = batch["tokens", "sampled"].to(states.index.device)
    nodes = states.before(sampled)
    _, episode, size = batch["episode"].to(nodes.device)[sampled.nonzero()[:, 0]].unique(False, True, True)
    layers = []
    for calls in zip(*(output.router_logits for output in states.outputs), strict=True):
        probability = torch.cat([logits.flatten(0, -2) for logits in calls]).index_select(0, nodes).float().softmax(1)
        experts = probability.shape[1]
        picked = torch.zeros_like(probability).scatter_(1, probability.topk(top_k).indices, 1.0)
        load = picked.new_zeros(len(size), experts).index_add_(0, episode, picked) / size[:, None]
        layers.append(experts * (load[episode] * probability).sum(1))
    return layers[0].new_zeros(sampled.shape).masked_scatter(sampled, torch.stack(layers).mean(0))
