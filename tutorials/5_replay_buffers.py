# %% [markdown]
# # Replay buffers and off-policy learning
#
# So far each batch served one update and was thrown away. Where episodes are costly (long answers, slow tools, a paid
# judge) it pays to use them several times. But a stored episode was drawn by an older policy. We see what a buffer
# keeps, how far old rows drift, and how the loss allows for it.

# %%
from itertools import islice

import torch

import rlkit

policy = rlkit.Policy.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
engine = rlkit.LocalEngine(policy)
tasks, held_out = rlkit.envs.BUILT_IN["arithmetic"]("train"), rlkit.envs.BUILT_IN["arithmetic"]("test")
collector = rlkit.Collector(tasks, engine, prompts_per_step=8, num_generations=8, max_completion_length=20)
evaluate = rlkit.Evaluator(held_out, engine, max_completion_length=20)
before, _ = evaluate()

# %% [markdown]
# ## A buffer between the collector and the learner
#
# Advantages come *before* the buffer, while each group is sure to be whole. The buffer holds 16 groups, which is two
# batches. It drops the oldest to make room, and any that is more than 5 updates old. `sample` draws whole groups:
# their rows share a prompt, which the learner computes only once.
#
# We collect five times, and update three times for each.

# %%
GAP = "sampling/sampling_logp_difference/mean"
loss, advantage = rlkit.GRPOLoss(policy), rlkit.GroupAdvantage()
learner = rlkit.Learner(loss, learning_rate=2e-5)
buffer = rlkit.ReplayBuffer(16, max_staleness=5, policy=policy)

gaps = []
for fresh in islice(collector, 5):
    buffer.extend(advantage(fresh))
    for _ in range(3):
        batch = buffer.sample(6)
        age = policy.version - batch["tokens", "policy_version"][batch["tokens", "sampled"]]
        gaps.append(learner.step(batch)[GAP])
        print(f"Rows are {age.min()} to {age.max()} updates old, and their log-probs {gaps[-1]:.3f} off")

after, _ = evaluate()
print(f"Held-out accuracy, from 40 prompts: {before['reward']:.0%} -> {after['reward']:.0%}")

# %% [markdown]
# In the first update the rows are fresh, and the gap is only rounding. After that it is real: the policy would no
# longer draw these tokens as often, or as rarely, as they occur in the buffer.
#
# ## How the loss allows for it
#
# Each token keeps the log-probability that it was drawn with. The loss weights it by its probability now over its
# probability then. A mistake that the model has already unlearned gets a weight near 0, and is not punished again. The
# weight is capped at 3, so that no token takes over.

# %%
with torch.no_grad():
    now, value = policy(batch).log_prob.cpu(), loss(batch)["loss_objective"].cpu()
tokens = batch["tokens"]
weight = (now - tokens["engine_log_prob"]).exp().clamp(max=3)[tokens["sampled"]]
by_hand = -(weight * tokens["advantage"][tokens["sampled"]]).mean()
print(f"Weights run from {weight.min():.3f} to {weight.max():.3f}. The loss: {value:.4f}, by hand {by_hand:.4f}")

# %% [markdown]
# ## The limits
#
# The weight corrects a token's own probability, and not that of the text before it, and the stored advantage compares
# with an older group. So replay is sound only for rows that are a few updates old. Keep the buffer small, and watch
# the gap: if it grows and the reward stalls, reuse less. `docs/buffers.md` adds a limit on reuse, and priorities.
#
# To reuse only the latest batch, you need no buffer: `Learner(loss, epochs=2, mini_batches=2)` does that, with PPO's
# clip to hold the later updates back.
#
# ## Check
#
# Groups came back whole, old rows drifted, the loss weighted them as we said, and the model learned from them.

# %%
assert batch["group"].unique(return_counts=True)[1].tolist() == [8] * 6
assert max(gaps[1:]) > 2 * gaps[0]
torch.testing.assert_close(value, by_hand, rtol=1e-3, atol=1e-4)
assert after["reward"] > before["reward"] + 0.05
