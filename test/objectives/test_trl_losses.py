"""TRL's own loss code, run on the same tensors."""

from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from tabular import Given, row, total
from tiny import gradient, relative_error

from rlkit import GRPOLoss
from rlkit.data import from_rows
from rlkit.objectives import Clip, Constant, Masked, SequenceMean, Truncated

trl = pytest.importorskip("trl")
pytestmark = pytest.mark.slow

SHAPES = ["-sssss", "-ss--s", "-s", "-sss", "-s-sss", "-ssss"]


def case(*fields):
    torch.manual_seed(0)
    batch = from_rows([row(shape) for shape in SHAPES])
    sampled = batch["tokens", "sampled"]
    log_prob = -3 + 0.5 * torch.randn(sampled.shape)
    for name in fields:
        batch["tokens", name] = (log_prob + 0.7 * torch.randn(sampled.shape)) * sampled
    advantages = torch.tensor([1.0, -0.5, 0.3, -2.0, 0.0, 0.8])
    batch["tokens", "advantage"] = advantages[:, None] * sampled
    return Given(log_prob, torch.rand(sampled.shape)), batch, advantages


def trl_loss(trainer, policy, batch, advantages, tmp_path, **settings):
    args = trl.GRPOConfig(output_dir=tmp_path, use_cpu=True, bf16=False, **settings)
    args.steps_per_generation = 1
    own = {
        "args": args,
        "epsilon_low": args.epsilon,
        "epsilon_high": args.epsilon_high or args.epsilon,
        "use_vllm": "vllm_importance_sampling_mode" in settings,
        "model": policy,
        "aux_loss_enabled": False,
        "_entropy_bonus_enabled": bool(args.entropy_coef),
        "current_gradient_accumulation_steps": 1,
        "accelerator": SimpleNamespace(
            num_processes=1, device="cpu", sync_gradients=True, gather=lambda x: x, reduce=lambda x, reduction: x
        ),
        "_metrics": defaultdict(lambda: defaultdict(list)),
        "_get_per_token_logps_and_entropies": lambda *_, **__: (policy.log_prob, policy.entropy, None),
    }
    ids, mask = batch["tokens", "id"], batch["tokens", "sampled"].long()
    inputs = {"prompt_ids": ids, "prompt_mask": mask, "completion_ids": ids, "completion_mask": mask}
    inputs |= {"advantages": advantages, "num_items_in_batch": mask.sum().float()}
    inputs["old_logps"] = (policy.log_prob.detach() * mask).sum(1)
    for theirs, ours in {"old": "old_log_prob", "ref": "ref_log_prob", "sampling": "engine_log_prob"}.items():
        if ours in batch["tokens"]:
            inputs[f"{theirs}_per_token_logps"] = batch["tokens", ours]
    stand_in = SimpleNamespace(**vars(args) | own)
    return trainer._compute_loss(stand_in, policy, inputs), stand_in._metrics["train"]


DAPO = {"loss_type": "dapo", "epsilon_high": 0.28}
BOUNDS = {"vllm_importance_sampling_clip_max": 2.0, "vllm_importance_sampling_clip_min": 0.5}
PAIRS = {
    "grpo": (GRPOLoss, {"trust_region": Clip(0.2, 0.2), "aggregation": SequenceMean()}, {"loss_type": "grpo"}),
    "dapo": (GRPOLoss.dapo, {}, DAPO),
    "dr_grpo": (GRPOLoss.dr_grpo, {"max_completion_length": 9}, {"loss_type": "dr_grpo", "max_completion_length": 9}),
    "gspo": (
        GRPOLoss.gspo,
        {},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    ),
    "cispo": (GRPOLoss.cispo, {}, {"loss_type": "cispo", "epsilon_high": 5.0}),
    "sapo": (GRPOLoss.sapo, {}, {"loss_type": "sapo"}),
    "dual_clip": (GRPOLoss, {"trust_region": Clip(delta=1.5)}, DAPO | {"delta": 1.5}),
    "kl": (GRPOLoss, {"beta": 0.3}, DAPO | {"beta": 0.3}),
    "entropy": (GRPOLoss, {"entropy_coef": 0.3}, DAPO | {"entropy_coef": 0.3}),
    "truncated": (
        GRPOLoss,
        {"correction": Truncated(2, 0.5)},
        DAPO | BOUNDS | {"vllm_importance_sampling_mode": "token_truncate"},
    ),
    "masked": (
        GRPOLoss,
        {"correction": Masked(2, 0.5)},
        DAPO | BOUNDS | {"vllm_importance_sampling_mode": "token_mask"},
    ),
}


@pytest.mark.parametrize("old", [[], ["old_log_prob"]])
@pytest.mark.parametrize("name", PAIRS)
def test_value_gradient_and_metrics_equal_those_of_trl(name, old, tmp_path):
    make, ours, theirs = PAIRS[name]
    policy, batch, advantages = case("ref_log_prob", *old, *["engine_log_prob"] * ("correction" in ours))
    output = make(policy, **ours)(batch)
    expected, metrics = trl_loss(trl.GRPOTrainer, policy, batch, advantages, tmp_path, **theirs)
    assert total(output).item() == pytest.approx(expected.item(), abs=1e-6)
    assert relative_error(gradient(policy, total(output)), gradient(policy, expected)) < 1e-5
    for metric in ["entropy", "kl", "clip_ratio/region_mean", "sampling/importance_sampling_ratio/mean"]:
        if metric in metrics and name != "gspo":
            assert output["metrics", metric].mean().item() == pytest.approx(metrics[metric][0], abs=1e-6)


def test_rloo_has_the_gradient_of_trl_on_a_fresh_batch(tmp_path):
    policy, batch, advantages = case()
    expected, _ = trl_loss(trl.RLOOTrainer, policy, batch, advantages, tmp_path)
    got = total(GRPOLoss(policy, aggregation=Constant(1))(batch))
    assert relative_error(gradient(policy, got), gradient(policy, expected)) < 1e-5
