"""What each rank does in ``training/test_ranks.py``. A process that is started by name must be able to import it."""

import copy
import random
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from tiny import gradient, plain_scores, ragged_batch, relative_error, tiny_model, tiny_tokenizer
from torch.distributed.tensor import DTensor

from rlkit import GroupAdvantage, GRPOLoss, InputError, Learner, LoRA, Policy, RunError
from rlkit.data import from_rows
from rlkit.distributed import ranks, sharding
from rlkit.engines import LocalEngine, Request, Sampling, SGLangServerEngine
from rlkit.models.forward import micro_batches
from rlkit.models.forward.trunk import Trunk
from rlkit.models.reference import Reference
from rlkit.objectives import Constant, SequenceMean, TokenMean
from rlkit.training.checkpoints import Checkpoints


def sharded_pair(kind="llama", lora=False, recompute=False, dtype="float32", aggregation=None, **options):
    """A learner, and a whole copy of its model."""
    model = tiny_model(kind).to("cuda" if torch.cuda.is_available() else "cpu")
    if lora:
        model = LoRA(r=3).add_to(model).eval()
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.05)
    plain = copy.deepcopy(model)
    if recompute:
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    policy = Policy(model, tiny_tokenizer(), dtype)
    reference = Reference(policy)
    learner = Learner(GRPOLoss(policy, aggregation=aggregation), 1e-2, **{"max_grad_norm": None} | options)
    assert any(isinstance(weight, DTensor) for weight in policy.parameters())
    return learner, plain, reference


def stepped_gradient(learner, batch):
    seen = []

    def record(*_):
        weights = [weight for weight in learner.objective.parameters() if weight.requires_grad]
        seen.append(torch.cat([sharding.whole(weight.grad).flatten() for weight in weights]))

    with learner.optimizer.register_step_pre_hook(record):
        metrics = learner.step(batch)
    return seen[0], metrics


def check_gradient(batch, tolerance=1e-4, **options):
    """Against one process's plain ``transformers``, a row at a time."""
    learner, plain, _ = sharded_pair(**options)
    log_prob, entropy = plain_scores(plain, batch)
    sampled, advantage = (batch["tokens", key].to(plain.device) for key in ("sampled", "advantage"))
    weight = learner.objective.weigh(batch)["loss_weight"].to(plain.device)[:, None]
    weights = [w for w in plain.parameters() if w.requires_grad]
    expected = torch.cat([g.flatten() for g in torch.autograd.grad(-(log_prob * advantage * weight).sum(), weights)])
    got, metrics = stepped_gradient(learner, batch)
    norm = float(expected.norm())
    assert relative_error(got, expected * min(1, (options.get("max_grad_norm") or norm) / norm)) < tolerance, options
    assert metrics["grad_norm"] == pytest.approx(norm, rel=tolerance)
    assert metrics["loss"] == pytest.approx(float(-(advantage * weight).sum()), abs=1e-5)
    assert metrics["entropy"] == pytest.approx(float(entropy.detach()[sampled].mean()), rel=tolerance)


def gradients():
    batch = GroupAdvantage()(ragged_batch(groups=3))  # Three groups do not divide evenly.
    for aggregation in (TokenMean(), SequenceMean(), Constant(12)):
        for token_budget in (20, 10_000):
            check_gradient(batch, aggregation=aggregation, token_budget=token_budget)
    for options in ({"lora": True}, {"recompute": True}, {"lora": True, "recompute": True}, {"max_grad_norm": 0.01}):
        check_gradient(batch, token_budget=30, **options)
    for kind in ("qwen3_moe", "gpt2", "qwen3_5_text"):
        check_gradient(batch, kind=kind, token_budget=40)
    check_gradient(batch, tolerance=0.1, dtype="bfloat16")
    for kept in (batch["group"] == 1, batch["episode"] == 0):  # With one episode, a rank has nothing to train on.
        some = batch.clone()
        some["tokens", "advantage"] *= kept[:, None]
        check_gradient(some, token_budget=20)
    check_gradient(batch[batch["episode"] == 5])


def long_prompts(sizes, system=0):
    """Groups of these sizes. Under a budget of 50 tokens, each row is a pass."""
    rng, rows = random.Random(0), []
    for group, size in enumerate(sizes):
        prompt = [7] * system + rng.choices(range(3, 50), k=40 - system)
        for sample in range(size):
            tokens = {
                "id": [*prompt, 3 + sample, *rng.choices(range(3, 50), k=7)],
                "sampled": [False] * 40 + [True] * 8,
            }
            rows.append({"tokens": tokens, "group": group, "reward": rng.random()})
    return GroupAdvantage()(from_rows(rows))


def trunks():
    """On two ranks. The first case has trunks of 6 passes on one, and of 3 and 2 on the other."""

    def count(batch, **options):
        with mock.patch.object(Trunk, "backward", autospec=True, side_effect=Trunk.backward) as backward:
            check_gradient(batch, token_budget=50, **options)
        return backward.call_count

    uneven = long_prompts([6, 3, 2])
    for options in ({}, {"lora": True}, {"recompute": True}, {"lora": True, "recompute": True}):
        assert count(uneven, **options) == 2
    for options in ({"kind": "qwen3_moe"}, {"kind": "qwen3_5_text"}, {"kind": "qwen3_5_text", "recompute": True}):
        assert count(uneven, **options) == 2
    assert count(uneven, dtype="bfloat16", tolerance=0.1) == 2
    assert count(uneven, dtype="float16", tolerance=0.02) >= 2  # An update that overflows is done again.
    assert count(long_prompts([3, 2, 2], system=38)) == 1
    uneven["tokens", "id"][6:, 0] = torch.arange(5)  # One rank has nothing to share.
    assert count(uneven) == 0
    with mock.patch.object(Trunk, "leads_to", lambda *_: ranks.first()):  # As if an objective read other rows on one.
        count(long_prompts([2, 2]))


def token_budget():
    """With memory for the whole model's training state, sharding leaves room for more tokens."""
    learner, plain, _ = sharded_pair()
    policy, batch = learner.objective.model, ragged_batch()
    sharded, whole = (
        sum(4 * getattr(w, "_local_tensor", w).nbytes for w in model.base_model.parameters())
        for model in (policy.model, plain)
    )

    def budget(backbone, free):
        with mock.patch.object(micro_batches, "total_memory", return_value=free * 100 // 55):
            return micro_batches.default_token_budget(backbone, batch, False)

    alone = Policy(plain).backbone
    assert budget(policy.backbone, 2 * whole) == budget(alone, 3 * whole - sharded) > budget(alone, 2 * whole)


def scoring_and_sampling():
    batch = GroupAdvantage()(ragged_batch(groups=3))
    for lora in (False, True):
        learner, plain, early = sharded_pair(lora=lora, token_budget=30, epochs=2)
        policy = learner.objective.model
        late, start = Reference(policy), plain_scores(plain, batch)[0].detach().cpu()
        learner.step(batch)
        plain.load_state_dict({name: sharding.whole(w) for name, w in policy.model.state_dict().items()})
        now = plain_scores(plain, batch)[0].detach().cpu()
        assert (now - start).abs().max() > 0.1
        for _ in range(2):
            for scorer, expected in ((early, start), (late, start), (policy, now)):
                torch.testing.assert_close(scorer.log_probs(batch, 25), expected, atol=2e-4, rtol=0)
        request = Request([5, 6, 7], 6, seed=ranks.index(), sampling=Sampling(ignore_eos=True))
        (drawn,) = LocalEngine(policy).generate([request])
        ids = torch.tensor([[5, 6, 7, *drawn.ids]], device=plain.device)
        expected = plain(input_ids=ids).logits[0, 2:-1].log_softmax(-1)[range(6), drawn.ids]
        assert drawn.log_probs == pytest.approx(expected.tolist(), abs=2e-4)


def own_servers(folder, urls):
    """A sync raises if a server disagrees with the learner."""
    policy = Policy.from_pretrained(folder, dtype="float32", shard=True)
    learner = Learner(GRPOLoss(policy), 1e-2)
    with SGLangServerEngine(policy, urls[ranks.index()]) as engine:
        for _ in range(2):
            learner.step(GroupAdvantage()(ragged_batch()))
            engine.sync()


def rounding():
    """Every rank rounds its shards as one process rounds the whole, and the master weights stay exact."""
    batch = GroupAdvantage()(ragged_batch(groups=3))
    for options in ({}, {"recompute": True}, {"kind": "qwen3_moe", "lora": True}, {"kind": "qwen3_5_text"}):
        learner, plain, reference = sharded_pair(dtype="bfloat16", token_budget=1, **options)
        policy, alone = learner.objective.model, Policy(plain, dtype="bfloat16")
        for scorer in (policy, reference):
            assert torch.equal(scorer.log_probs(batch, 1), alone.log_probs(batch, 1)), options
        masters = {name: sharding.whole(weight) for name, weight in policy.model.state_dict().items()}
        torch.testing.assert_close(masters, plain.state_dict(), atol=0, rtol=0)
        torch.testing.assert_close(dict(policy.named_weights()), dict(alone.named_weights()), atol=0, rtol=0)
        assert learner.step(batch)["grad_norm"] > 0


def quantised(folder):
    """FSDP cannot split 4-bit matrices, so they stay whole."""
    batch, options = GroupAdvantage()(ragged_batch()), {"lora": LoRA(2), "load_in_4bit": True, "dtype": "float32"}
    policy, alone = (Policy.from_pretrained(folder, shard=shard, **options) for shard in (True, False))
    loss = GRPOLoss(alone)(batch)["loss_objective"]
    assert (
        relative_error(stepped_gradient(Learner(GRPOLoss(policy), max_grad_norm=None), batch)[0], gradient(alone, loss))
        < 1e-4
    )


def checkpoint_round_trip(folder):
    batch = GroupAdvantage()(ragged_batch())
    (first, *_), (second, *_) = sharded_pair(), sharded_pair()
    first.step(batch)
    Checkpoints(folder).save(1, first.state_dict())
    second.load_state_dict(Checkpoints(folder).load())
    for learner in (first, second):
        learner.step(batch)
    for a, b in zip(first.objective.parameters(), second.objective.parameters(), strict=True):
        torch.testing.assert_close(sharding.whole(a.detach()), sharding.whole(b.detach()), atol=1e-4, rtol=0)


def different_starts():
    model = tiny_model()
    torch.manual_seed(ranks.join() + ranks.index())
    learner = Learner(GRPOLoss(Policy(LoRA(r=3).add_to(model))))
    assert len(set(ranks.gather(sum(float(w.sum()) for w in learner.state_dict()["weights"].values())))) == 1
    with pytest.raises(RunError, match="different batches"):
        learner.step(GroupAdvantage()(ragged_batch(seed=ranks.index())))


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    gradients()
    scoring_and_sampling()
    rounding()
    checkpoint_round_trip(Path(sys.argv[1]))


def eight_bits():
    with pytest.raises(InputError, match="cannot train sharded weights"):
        sharded_pair(optim="adamw_8bit")
    learner, *_ = sharded_pair(lora=True, optim="adamw_8bit")

    def weights():
        return torch.cat([weight.flatten() for weight in learner.state_dict()["weights"].values()]).tolist()

    before = weights()
    learner.step(GroupAdvantage()(ragged_batch()))
    first, second = ranks.gather(weights())
    assert first == second != before
