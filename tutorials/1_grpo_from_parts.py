# %% [markdown]
# # GRPO from its parts
#
# We teach a 135M-parameter model two-digit sums. On the way we take one step of GRPO apart: what is sampled, how it
# is scored, and what the loss makes of the scores.
#
# ## A policy, tasks and an engine
#
# The *policy* is the model that we train. *Tasks* are prompts with a reward. The *engine* samples from the policy, and
# picks up its new weights after every update.

# %%
from itertools import islice

import torch

import rlkit
from rlkit.data import column

policy = rlkit.Policy.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
engine = rlkit.LocalEngine(policy)
tasks, held_out = rlkit.envs.BUILT_IN["arithmetic"]("train"), rlkit.envs.BUILT_IN["arithmetic"]("test")

evaluate = rlkit.Evaluator(held_out, engine, max_completion_length=20)
before, _ = evaluate()
print(f"Held-out accuracy: {before['reward']:.0%}")

# %% [markdown]
# GRPO can only make more likely what the model already does now and then. If this number were 0, we would need easier
# tasks or a supervised warm start, as in tutorial 3.
#
# ## A batch
#
# The *collector* samples a *group* of completions for each prompt, and scores them. A batch is a plain `TensorDict`
# with a row for each. `tokens.sampled` marks what the model wrote: only those tokens are trained on.

# %%
collector = rlkit.Collector(tasks, engine, prompts_per_step=8, num_generations=8, max_completion_length=20)
batch = next(batch for batch in collector if batch["reward"].any())  # The first with a right answer to look at.

tokens = batch[0]["tokens"]
print("The row:", repr(policy.tokenizer.decode(tokens["id"][: batch["length"][0]])))
print("Sampled:", repr(policy.tokenizer.decode(tokens["id"][tokens["sampled"]])))

# %% [markdown]
# ## Advantages
#
# A reward of 1 says little: the sum may have been easy. GRPO compares each completion with the others of its group.
# The *advantage* is the reward minus the group's mean, over the group's standard deviation, and every sampled token of
# the row gets it. A group that is all right, or all wrong, teaches nothing.

# %%
advantage = rlkit.GroupAdvantage()
batch = advantage(batch)

rewards = batch["reward"].view(8, 8)
by_hand = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
torch.testing.assert_close(batch["tokens", "advantage"], by_hand[:, None] * batch["tokens", "sampled"])

shown = batch["group"] == batch["group"][by_hand.argmax()]
print(column(batch[shown], "prompt")[0])
for text, value in zip(column(batch[shown], "completion"), by_hand[shown], strict=True):
    print(f"{value:+.2f} {text!r}")

# %% [markdown]
# ## The loss
#
# The loss raises the log-probability of tokens with a positive advantage, and lowers that of the others. It needs only
# the policy and a batch. The *learner* adds the optimiser, splits the batch to fit in memory, and clips the gradient.
#
# Do not watch the loss's value: advantages add up to about 0, and so does it. Watch the reward.

# %%
learner = rlkit.Learner(rlkit.GRPOLoss(policy), learning_rate=2e-5)

old = policy.log_probs(batch)
learner.step(batch)
change = (policy.log_probs(batch) - old).sum(1)
better, worse = change[by_hand > 0].mean(), change[by_hand < 0].mean()
print(f"Log-probability of the better completions: {better:+.2f}. Of the worse: {worse:+.2f}")

# %% [markdown]
# ## The loop
#
# Training is this step, over and over.

# %%
for step, batch in enumerate(islice(collector, 10), 2):
    metrics = learner.step(advantage(batch))
    print(f"Step {step}: reward {batch['reward'].mean():.2f}, entropy {metrics['entropy']:.2f}")

after, _ = evaluate()
print(f"Held-out accuracy: {before['reward']:.0%} -> {after['reward']:.0%}")

# %% [markdown]
# ## Check
#
# One update favoured the better completions, and a few more raised the accuracy on sums that were never trained on.
# `rlkit grpo` is this same loop for 30 steps, with logs and checkpoints.

# %%
assert better > worse
assert after["reward"] > before["reward"] + 0.1
