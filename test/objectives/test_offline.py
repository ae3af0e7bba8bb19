import copy
import math

import pytest
import torch
import transformers
from tiny import gradient, plain_scores, ragged_batch, relative_error, tiny_model, tiny_policy, tiny_tokenizer

import rlkit
from rlkit import BradleyTerryLoss, DPOLoss, InputError, SFTLoss
from rlkit.data import from_rows
from rlkit.models import Scores
from rlkit.training import HeldOutLoss


class Given(torch.nn.Module):
    """A model whose outputs are its weights."""

    def __init__(self, values):
        super().__init__()
        self.values = torch.nn.Parameter(torch.tensor(values))

    def forward(self, batch):
        return self.values if self.values.ndim == 1 else Scores(self.values, torch.zeros_like(self.values), None)


def two_pairs():
    """The second pair has its rejected row first. Rows 0 and 3 have two sampled tokens; the others one."""
    rows = [
        {"tokens": {"id": [1] * (1 + n), "sampled": [False] + [True] * n}, "group": i // 2, "reward": reward}
        for i, (n, reward) in enumerate([(2, 1), (1, 0), (1, 0), (2, 1)])
    ]
    batch = from_rows(rows)
    return batch.set(("tokens", "ref_log_prob"), -1.0 * batch["tokens", "sampled"])


LOG_PROBS = [[0, -0.5, -0.5], [0, -3.0, 0], [0, -0.5, 0], [0, -1.0, -2.0]]  # log-ratios 1, -2, 0.5 and -1


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def value_and_gradient(objective, batch):
    loss = objective(batch)["loss_objective"]
    return loss.item(), gradient(objective, loss).tolist()


def test_sft_by_hand():
    batch = two_pairs()
    value, slopes = value_and_gradient(SFTLoss(Given(LOG_PROBS)), batch)
    assert value == pytest.approx(7.5 / 6)
    assert slopes == pytest.approx((batch["tokens", "sampled"].flatten() / -6).tolist())


@pytest.mark.parametrize(
    ("loss_type", "losses", "slopes"),
    [
        ("sigmoid", [-math.log(sigmoid(1.5)), -math.log(sigmoid(-0.75))], [-sigmoid(-1.5) / 2, -sigmoid(0.75) / 2]),
        ("hinge", [0, 1.75], [0, -0.5]),
        ("ipo", [(2.5 - 1) ** 2, (-1 - 1) ** 2], [2 * 1.5, 2 * -2]),
    ],
)
def test_dpo_by_hand(loss_type, losses, slopes):
    """The gaps are 3 and -1.5; per token, 2.5 and -1. ``slopes`` are with respect to them."""
    value, got = value_and_gradient(DPOLoss(Given(LOG_PROBS), beta=0.5, loss_type=loss_type), two_pairs())
    a, b = (slope / 2 for slope in slopes)
    n = 2 if loss_type == "ipo" else 1
    assert value == pytest.approx(sum(losses) / 2)
    assert got == pytest.approx([0, a / n, a / n, 0, -a, 0, 0, -b, 0, 0, b / n, b / n])


def test_bradley_terry_by_hand():
    objective = BradleyTerryLoss(Given([2.0, 1.0, 0.5, -1.5]), center_rewards_coefficient=0.1)
    value, slopes = value_and_gradient(objective, two_pairs())
    assert value == pytest.approx((-math.log(sigmoid(1)) + 0.1 * 9 - math.log(sigmoid(-2)) + 0.1 * 1) / 2)
    a, b = sigmoid(-1), sigmoid(2)
    assert slopes == pytest.approx([(0.6 - a) / 2, (0.6 + a) / 2, (b - 0.2) / 2, (-b - 0.2) / 2])


@pytest.mark.parametrize(
    ("key", "values"),
    [("reward", [1, 0, 1, 1]), ("reward", [1, 0, math.nan, 1]), ("masked", [False] * 2 + [True, False])],
)
def test_a_pair_without_a_preference_is_not_counted(key, values):
    output = DPOLoss(Given(LOG_PROBS), beta=0.5)(two_pairs().set(key, torch.tensor(values)))
    assert output["loss_objective"].item() == pytest.approx(-math.log(sigmoid(1.5)))
    assert output["metrics", "rewards/margins"].tolist() == [1.5]


def test_what_is_no_pair_is_refused():
    with pytest.raises(InputError, match="group 1 has 1"):
        DPOLoss(Given(LOG_PROBS))(two_pairs()[:3])
    with pytest.raises(InputError, match="whole_texts"):
        BradleyTerryLoss(Given([0.0]))(ragged_batch(size=2))
    with pytest.raises(InputError, match="ReferenceLogProb"):
        DPOLoss(Given(LOG_PROBS))(ragged_batch(size=2))


def classifier():
    return tiny_model(auto=transformers.AutoModelForSequenceClassification, num_labels=1, pad_token_id=2)


def case(name, device):
    """An objective, a batch in a scrambled order, and the loss from plain ``transformers``, a row at a time."""
    batch = ragged_batch(groups=5, size=2, temperature=1.0)
    if name == "reward":
        batch = batch[batch["part"] == 0]
    batch = batch[torch.randperm(len(batch), generator=torch.Generator().manual_seed(0))]
    model = (classifier() if name == "reward" else tiny_model()).to(device)
    if name == "sft":
        plain = -plain_scores(model, batch)[0].sum() / batch["tokens", "sampled"].sum()
        return SFTLoss(rlkit.Policy(model)), batch.set("temperature", batch["temperature"] * 0.7), plain
    if name == "reward":
        rows = [ids[None, :n].to(device) for ids, n in zip(batch["tokens", "id"], batch["length"], strict=True)]
        scores = torch.stack([model.score(model.model(ids)[0][0, -1])[0] for ids in rows])
        objective = BradleyTerryLoss(rlkit.ScalarModel(model))
    else:
        rlkit.ReferenceLogProb(tiny_policy(seed=1).requires_grad_(False))(batch)
        scores = 0.1 * (plain_scores(model, batch)[0] - batch["tokens", "ref_log_prob"].to(device)).sum(1)
        objective = DPOLoss(rlkit.Policy(model))
    plain = 0
    for group in range(5):
        one, other = (batch["episode"] == 2 * group + i for i in range(2))
        sign = 1 if batch["reward"][one][0] > batch["reward"][other][0] else -1
        plain = plain - (sign * (scores[one].sum() - scores[other].sum())).sigmoid().log() / 5
    return objective, batch, plain


@pytest.mark.parametrize("token_budget", [1, 70, 10_000])
@pytest.mark.parametrize("name", ["sft", "dpo", "reward"])
def test_every_split_gives_the_loss_and_gradient_of_the_plain_model(name, token_budget, device):
    objective, batch, plain = case(name, device)
    expected, seen = gradient(objective, plain), []
    assert HeldOutLoss(objective, batch, token_budget)()[0]["loss"] == pytest.approx(plain.item(), rel=1e-4)
    learner = rlkit.Learner(objective, token_budget=token_budget, max_grad_norm=None)
    learner.optimizer.register_step_pre_hook(lambda *_: seen.append(gradient(objective)))
    assert learner.step(batch)["loss"] == pytest.approx(plain.item(), rel=1e-4)
    assert relative_error(seen[0], expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sft", "sigmoid", "hinge", "ipo", "reward"])
def test_trl_gives_the_same_loss_and_gradient_from_the_same_rows(name, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    texts = [("Two and two?", " Four.", " Five, I think."), ("Sky:", " blue", " green"), ("Hi", " there you", " no")]
    rows = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in texts]
    model, tokenizer = classifier() if name == "reward" else tiny_model(attention_dropout=0.0), tiny_tokenizer()
    tokenizer.pad_token = "<|endoftext|>"
    settings = {"output_dir": tmp_path, "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    if name == "sft":
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    if name == "reward":
        rows = [{"prompt": [{"role": "user", "content": p}]} for p, _, _ in texts]
        for row, (_, *replies) in zip(rows, texts, strict=True):
            row["chosen"], row["rejected"] = ([{"role": "assistant", "content": reply}] for reply in replies)
    given = {"model": copy.deepcopy(model), "train_dataset": datasets.Dataset.from_list(rows)}
    given["processing_class"] = tokenizer
    text = {"whole_texts": True} if name == "reward" else {"raw_prompts": True}
    batch = rlkit.ConversationCollector(rlkit.Conversations(rows, pairs=name != "sft"), tokenizer, **text).once()
    if name == "sft":
        trainer, ours = trl.SFTTrainer(args=trl.SFTConfig(**settings), **given), SFTLoss(rlkit.Policy(model))
    elif name == "reward":
        trainer = trl.RewardTrainer(args=trl.RewardConfig(center_rewards_coefficient=0.1, **settings), **given)
        ours = BradleyTerryLoss(rlkit.ScalarModel(model), center_rewards_coefficient=0.1)
    else:
        args = trl.DPOConfig(beta=0.2, loss_type=[name], **settings)
        trainer = trl.DPOTrainer(args=args, ref_model=tiny_model(seed=1), **given)
        ours = DPOLoss(rlkit.Policy(model), beta=0.2, loss_type=name)
        rlkit.ReferenceLogProb(tiny_policy(seed=1).requires_grad_(False))(batch)
    theirs = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    loss = ours(batch)["loss_objective"]
    assert loss.item() == pytest.approx(theirs.item(), rel=1e-4)
    assert relative_error(gradient(ours, loss), gradient(trainer.model, theirs)) < 1e-4


def test_a_pair_whose_rows_stand_twice_is_refused():
    rows = [{"tokens": {"id": [4, i], "sampled": [False, True], "ref_log_prob": [0, -1]}, "reward": i} for i in (5, 6)]
    with pytest.raises(InputError, match="doubled"):
        DPOLoss(tiny_policy())(from_rows(rows)[[0, 1, 1]])
