# %% [markdown]
# # Your own loss and transform
#
# A method in rlkit is two small things: a *transform* that says how good each token was, and an *objective* that turns
# this into a loss. We write one of each, test them against something that we trust, and train with them.
#
# We ask for float32, because we are going to compare gradients closely.

# %%
from itertools import islice

import torch

import rlkit
from rlkit.data import first_rows
from rlkit.objectives import Objective
from rlkit.transforms import Transform


def brevity(completion_ids, **kwargs):
    return [-len(ids) for ids in completion_ids]


policy = rlkit.Policy.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
rows = [f"What is {n} + {n + 3}?" for n in range(10, 60)]
tasks = rlkit.Tasks(rows, [brevity], system_prompt="Answer briefly.")
collector = rlkit.Collector(tasks, rlkit.LocalEngine(policy), 3, num_generations=8, max_completion_length=20)
batch = next(collector)

# %% [markdown]
# ## A transform
#
# With `GroupAdvantage`, one wild reward flattens the differences among the rest of its group. Ranks do not care: our
# advantage is the share of the group that an episode beats, minus the share that beats it.
#
# Three habits keep a transform right on any batch:
#
# - Find groups by `batch["group"]`, never by position.
# - Count episodes, not rows: a multi-turn episode may have several. `first_rows` marks one row of each.
# - A reward of NaN means "not scored". It gets no advantage, and is nobody's rival.


# %%
class RankAdvantage(Transform):
    in_keys = ("reward", "group", "episode", ("tokens", "sampled"))
    out_keys = (("tokens", "advantage"),)

    def transform(self, batch):
        reward, group = batch["reward"], batch["group"]
        rivals = (group[:, None] == group) & first_rows(batch) & reward.isfinite()
        wins = (reward[:, None] - reward).nan_to_num().sign()
        rank = (wins * rivals).sum(1) / rivals.sum(1).clamp(min=1)
        return batch.set(("tokens", "advantage"), rank[:, None] * batch["tokens", "sampled"])


advantage = RankAdvantage()
batch = advantage(batch)

wild = batch.clone()
wild["reward"] = -((-batch["reward"]) ** 5)
same_ranks = torch.equal(advantage(wild)["tokens", "advantage"], batch["tokens", "advantage"])
print("Stretching the rewards changes nothing:", same_ranks)

# %% [markdown]
# ## An objective
#
# REINFORCE is minus the advantage times the log-probability. `losses` returns scalars under `loss_*` names, and
# metrics with a value per token.
#
# The learner calls it on one micro-batch at a time, so it must not take a mean. `add_up` gives each sampled token the
# weight that it has in the whole batch.


# %%
class Reinforce(Objective):
    in_keys = (("tokens", "advantage"),)

    def losses(self, batch):
        scores = self.model(batch)
        tokens = batch["tokens"].to(scores.log_prob.device)
        loss = self.add_up(-tokens["advantage"] * scores.log_prob, batch)
        return {"loss_objective": loss}, {"entropy": scores.entropy[tokens["sampled"]]}


# %% [markdown]
# ## Test it
#
# A wrong loss rarely crashes; it just learns less. Two things should hold. On fresh samples GRPO's ratio is 1, so its
# gradient is that of REINFORCE. And the gradients of a batch's pieces should add up to that of the whole.


# %%
def gradient(objective, pieces=1):
    policy.zero_grad()
    for piece in objective.weigh(batch).chunk(pieces):
        objective(piece)["loss_objective"].backward()
    return policy.model.get_input_embeddings().weight.grad


ours = gradient(Reinforce(policy))
from_grpo = (gradient(rlkit.GRPOLoss(policy, correction=None)) - ours).norm() / ours.norm()
from_pieces = (gradient(Reinforce(policy), pieces=2) - ours).norm() / ours.norm()
print(f"Relative distance from GRPO's gradient: {from_grpo:.1e}. From that of two pieces: {from_pieces:.1e}")

# %% [markdown]
# ## Train with it
#
# Nothing else changes. This loss has no trust region and no correction for stale samples, so it suits one update on
# each fresh batch. To change only the clip, pass `GRPOLoss` a function as its `trust_region`; to keep its KL term and
# its correction, subclass `OnlineObjective`.

# %%
learner = rlkit.Learner(Reinforce(policy), learning_rate=3e-5)
lengths = []
for batch in islice(collector, 6):
    learner.step(advantage(batch))
    lengths.append(-batch["reward"].mean().item())
    print(f"Mean length: {lengths[-1]:.1f} tokens")

# %% [markdown]
# ## Check

# %%
assert same_ranks
assert from_grpo < 1e-3 and from_pieces < 1e-3
assert lengths[-1] < 0.8 * lengths[0]
