"""Changes to rewards. They come before advantages, and an episode that was not scored stays so."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.data import column, episode_tokens, first_rows, masked_rows, require, sum_by
from rlkit.errors import InputError
from rlkit.transforms.token_rewards import REWARD_KEYS, set_reward, token_rewards
from rlkit.transforms.transform import Transform

_WRITTEN = ("reward", ("tokens", "reward"))


class WeightedReward(Transform):
    """Recomputes ``reward`` as a weighted sum of ``rewards.<name>``. Apply it before other reward shaping.

    As in a ``Rubric``, a reward that is missing for an episode takes its group's mean, and so gives no advantage.

    Args:
        weights: One for each of the batch's rewards. That of ``"env"`` applies to each turn's reward.
    """

    in_keys = ("rewards", "group", *REWARD_KEYS)
    out_keys = _WRITTEN

    def __init__(self, weights: Mapping[str, float]) -> None:
        super().__init__()
        self.weights = dict(weights)

    def transform(self, batch: TensorDict) -> TensorDict:
        parts = dict(batch["rewards"].items())
        if missing := parts.keys() - self.weights.keys():
            raise InputError(f"WeightedReward has no weight for the batch's rewards: {', '.join(sorted(missing))}.")
        if (turn := batch.get(("tokens", "turn"), None)) is not None:
            inside = (turn[:, :-1] == turn[:, 1:]) & (turn[:, 1:] > 0)
            if token_rewards(batch)[:, :-1][inside].any():
                raise InputError(
                    "WeightedReward cannot tell whose the rewards of single tokens are. Apply it before other shaping, "
                    "and give the weights of rewards with values per token to the Rubric."
                )
        # An env that gave no reward has added nothing.
        filled = {name: x.nan_to_num() if name == "env" else _without_gaps(x, batch) for name, x in parts.items()}
        total = torch.stack([self.weights[name] * values for name, values in filled.items()]).sum(0)
        batch["tokens", "reward"] = token_rewards(batch) * self.weights.get("env", 1.0)
        return set_reward(batch, torch.where(batch["reward"].isfinite(), total, torch.nan))


class OverlongPenalty(Transform):
    """DAPO's soft punishment: from 0 at ``max_length - soft_length`` sampled tokens, to ``penalty`` at ``max_length``.

    The paper's penalty is 1 on rewards of -1 and 1. On rewards of 0 and 1, the same strength is 0.5.
    """

    in_keys = REWARD_KEYS
    out_keys = _WRITTEN

    def __init__(self, max_length: int, soft_length: int, penalty: float = 1.0) -> None:
        super().__init__()
        if not 0 < soft_length <= max_length:
            raise InputError(f"The overlong penalty's soft length must be from 1 to {max_length}, not {soft_length}.")
        self.max_length, self.soft_length, self.penalty = max_length, soft_length, penalty

    def transform(self, batch: TensorDict) -> TensorDict:
        excess = episode_tokens(batch) - (self.max_length - self.soft_length)
        return set_reward(batch, batch["reward"] - self.penalty * (excess / self.soft_length).clamp(0, 1))


class TruncationPenalty(Transform):
    """Subtracts ``penalty`` from the reward of each truncated episode: one whose stop reason is ``"length"``."""

    in_keys = ("stop_reason", *REWARD_KEYS)
    out_keys = _WRITTEN

    def __init__(self, penalty: float = 1.0) -> None:
        super().__init__()
        self.penalty = penalty

    def transform(self, batch: TensorDict) -> TensorDict:
        return set_reward(batch, batch["reward"] - self.penalty * _truncated(batch))


class MaskTruncated(Transform):
    """Leaves truncated episodes out of the loss. Their rewards still count in their group's baseline."""

    in_keys = ("stop_reason",)
    out_keys = ("masked",)

    def transform(self, batch: TensorDict) -> TensorDict:
        return batch.set("masked", _truncated(batch) | masked_rows(batch))


class KLPenalty(Transform):
    """A KL penalty in the reward: each sampled token's reward loses ``beta * (log-prob - reference's log-prob)``.

    The log-prob is ``old_log_prob`` if the batch has it, else ``engine_log_prob``, which costs no pass.
    """

    in_keys = (("tokens", "ref_log_prob"), *REWARD_KEYS)
    out_keys = _WRITTEN

    def __init__(self, beta: float) -> None:
        super().__init__()
        self.beta = beta

    def transform(self, batch: TensorDict) -> TensorDict:
        tokens = batch["tokens"]
        name = "engine_log_prob" if "engine_log_prob" in tokens and "old_log_prob" not in tokens else "old_log_prob"
        require(batch, [("tokens", name)], "KLPenalty")
        paying = tokens["sampled"] & batch["reward"].isfinite()[:, None]
        penalty = torch.where(paying, self.beta * (tokens[name] - tokens["ref_log_prob"]), 0)
        batch["tokens", "reward"] = token_rewards(batch) - penalty
        return batch.set("reward", batch["reward"] - sum_by(penalty.sum(1), batch["episode"]))


def _without_gaps(values: Tensor, batch: TensorDict) -> Tensor:
    known, group = first_rows(batch) & values.isfinite(), batch["group"]
    mean = sum_by(values.double().where(known, 0), group) / sum_by(known.long(), group).clamp(min=1)
    return values.where(values.isfinite(), mean.to(values.dtype))


def _truncated(batch: TensorDict) -> Tensor:
    cut = [reason == "length" for reason in column(batch, "stop_reason")]
    return torch.tensor(cut, dtype=torch.bool, device=batch["length"].device)
