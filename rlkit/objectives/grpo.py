"""The policy-gradient loss of the GRPO family."""

from __future__ import annotations

from tensordict import TensorDict
from torch import Tensor

from rlkit.models import Policy
from rlkit.objectives.aggregation import Aggregation
from rlkit.objectives.objective import Objective
from rlkit.objectives.trust_regions import Clip


class GRPOLoss(Objective):
    """A trust region on current / old, weighted by the capped ratio old / engine.

    Reads ``("tokens", "advantage")`` and, if they are there, ``old_log_prob`` and ``engine_log_prob``. Without
    ``old_log_prob``, old is this very pass, detached.
    """

    in_keys = (("tokens", "advantage"),)

    def __init__(
        self,
        policy: Policy,
        *,
        trust_region: Clip | None = None,
        aggregation: Aggregation | None = None,
        correction_cap: float = 3.0,
    ) -> None:
        super().__init__(policy, aggregation)
        self.trust_region, self.correction_cap = trust_region or Clip(), correction_cap

    def losses(self, batch: TensorDict) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        scores = self.model(batch)
        tokens = batch["tokens"].to(scores.log_prob.device, non_blocking=False)
        sampled, advantage = tokens["sampled"], tokens["advantage"]
        old = tokens.get("old_log_prob", scores.log_prob.detach())
        ratio = (scores.log_prob - old).exp()
        token_losses = self.trust_region(ratio, advantage)
        low, high = self.trust_region.clipped(ratio, advantage)
        metrics = {
            "entropy": scores.entropy,
            "clip_ratio/low_mean": low,
            "clip_ratio/high_mean": high,
            "clip_ratio/region_mean": low | high,
        }
        if (engine := tokens.get("engine_log_prob", None)) is not None:
            correction = (old - engine).exp().clamp(max=self.correction_cap)
            token_losses = token_losses * correction
            metrics |= {f"sampling/sampling_logp_difference/{x}": (old - engine).abs() for x in ("mean", "max")}
            metrics |= {f"sampling/importance_sampling_ratio/{x}": correction for x in ("min", "mean", "max")}
        losses = {"loss_objective": self.add_up(token_losses, batch)}
        return losses, {name: values[sampled] for name, values in metrics.items()}

    def needs_gradient(self, batch: TensorDict) -> Tensor:
        return super().needs_gradient(batch) & batch["tokens", "advantage"].any(1)

    def before_updates(self, batch: TensorDict, token_budget: int | None) -> TensorDict:
        if batch.get(("tokens", "old_log_prob"), None) is None:
            batch["tokens", "old_log_prob"] = self.model.log_probs(batch, token_budget)
        return batch
