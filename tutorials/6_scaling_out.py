# %% [markdown]
# # Scaling out
#
# A run outgrows a machine in three ways: the update does not fit in memory, the learner waits for rollouts, or one
# device is too slow. Each is met by changing a part, and the loop stays as it is. We try the first two here, on a CPU.
#
# ## Memory: LoRA
#
# Each trained weight costs 16 bytes: itself, its gradient and Adam's two moments, in float32. With LoRA the model is
# frozen, and only a small adapter is trained.

# %%
import asyncio
from itertools import islice

import rlkit


def brevity(completion_ids, **kwargs):
    return [-len(ids) for ids in completion_ids]


policy = rlkit.Policy.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", lora=rlkit.LoRA(8))
trained = sum(w.numel() for w in policy.parameters() if w.requires_grad) / sum(w.numel() for w in policy.parameters())
print(f"Trained: {trained:.1%} of the weights")

# %% [markdown]
# ## Memory: smaller micro-batches
#
# `token_budget` is the most distinct tokens in one pass. The learner adds up the passes' gradients, so the budget
# changes memory and speed, and nothing else. A learning rate of 0 lets us compare two budgets on the same weights.

# %%
rows = [f"What is {n} + {n + 3}?" for n in range(10, 60)]
settings = {"prompts_per_step": 2, "num_generations": 4, "max_completion_length": 16}
tasks, advantage = rlkit.Tasks(rows, [brevity], system_prompt="Answer briefly."), rlkit.GroupAdvantage()

with rlkit.Collector(tasks, rlkit.LocalEngine(policy), **settings) as collector:
    batch = advantage(next(collector))
small, large = (
    rlkit.Learner(rlkit.GRPOLoss(policy), learning_rate=0, token_budget=budget).step(batch)["grad_norm"]
    for budget in (80, 4096)
)
print(f"The gradient's norm: {small:.5f} in small micro-batches, {large:.5f} in one")

# %% [markdown]
# ## Waiting: collect ahead of the learner
#
# Real rewards are often slow: a judge, a compiler, a browser. A `Collector` works in step, so the learner waits for
# every one of them. An `AsyncCollector` goes on sampling and scoring during the update.
#
# The price is *staleness*: a row may come from weights that are a few steps old. `max_staleness` bounds it, and the
# loss weights each token back to the probability that it was drawn with.


# %%
async def slow_judge(completion_ids, **kwargs):
    await asyncio.sleep(1)
    return brevity(completion_ids)


learner = rlkit.Learner(rlkit.GRPOLoss(policy), learning_rate=1e-4)
tasks, staleness = rlkit.Tasks(rows, [slow_judge], system_prompt="Answer briefly."), []

with rlkit.AsyncCollector(tasks, rlkit.LocalEngine(policy), max_staleness=2, **settings) as collector:
    for batch in islice(collector, 5):
        staleness.append(policy.version - int(batch["tokens", "policy_version"][batch["tokens", "sampled"]].min()))
        metrics = learner.step(advantage(batch)) | collector.metrics
        print(
            f"Waited {metrics['time/learner_idle']:.1f} s. Staleness {staleness[-1]}. "
            f"Engine and learner differ by {metrics['sampling/sampling_logp_difference/mean']:.4f} a token."
        )

# %% [markdown]
# The first batch is waited for, and later ones are mostly ready. In a real run, `time/learner_idle` tells you whether
# to allow more staleness or add engines; `time/collector_idle` says that the learner is the slower side.
#
# ## More devices
#
# These need other packages or hardware, so this script does not run them. Each page says what has been tested.
#
# | the limit | in Python | on the command line | page in `docs/` |
# | --- | --- | --- | --- |
# | sampling on one GPU | `rlkit.VLLMEngine(policy)` | `--engine vllm` | `engines.md` |
# | sampling needs its own GPUs | `rlkit.VLLMServerEngine(policy, urls)` | `--engine vllm-server` | `engines.md` |
# | envs need many cores | `rlkit.RayCollector(tasks, policy, workers=8)` | `--ray_workers 8` | `ray.md` |
# | the model needs several GPUs | the same script, under `torchrun` | `torchrun -m rlkit grpo` | `distributed.md` |
#
# Change one thing at a time, and look at `time/collect` and `time/update` first: only the larger is worth working on.
#
# ## Check
#
# LoRA trains a small share of the weights. The budget left the gradient alone. Collection did run ahead of the learner,
# and never further than we allowed.

# %%
assert trained < 0.03
assert large > 0 and abs(small - large) < 1e-3 * large
assert 1 <= max(staleness) <= 2
