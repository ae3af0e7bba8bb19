# %% [markdown]
# # Your own data and reward
#
# We train a model to sort things into animals and plants, in few words. The data is a CSV file, and the rewards are
# plain functions.
#
# ## The data
#
# A row needs a prompt. Its other columns go to the rewards, by name. Some rows are held out, to tell learning from
# memorising.

# %%
import csv
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import rlkit
from rlkit.data import column
from rlkit.rewards import Rubric, completion_text

THINGS = {
    "animal": "dog cat horse tiger whale eagle rabbit shark goat frog wolf sheep lion duck bear mouse",
    "plant": "rose oak fern tulip cactus daisy pine bamboo ivy maple lily wheat orchid willow palm clover",
}
scratch = TemporaryDirectory()
folder = Path(scratch.name)
for name, part in {"train.csv": slice(12), "test.csv": slice(12, None)}.items():
    with open(folder / name, "w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["question", "label"])
        for label, things in THINGS.items():
            table.writerows([f"Is the {thing} an animal or a plant?", label] for thing in things.split()[part])

# %% [markdown]
# ## A reward, and how to cheat it
#
# A reward takes the completions of one prompt, and any column that it names, and returns a number for each. `None`
# means "cannot tell", and is left out of the comparison. Here is a first try:


# %%
def mentions_label(completions, label, **kwargs):
    return [float(x in completion_text(text).lower()) for text, x in zip(completions, label, strict=True)]


examples = {"completions": ["An animal.", "A plant.", "An animal or a plant."], "label": ["animal"] * 3}
print(mentions_label(**examples))

# %% [markdown]
# It pays in full for naming both labels, which is always safe and takes no knowledge. The model learns what is paid
# for, not what was meant. So try every reward on a few lazy answers before you train on it.


# %%
def right_label(completions, label, **kwargs):
    named = [{x for x in THINGS if x in completion_text(text).lower()} for text in completions]
    return [float(found == {x}) for found, x in zip(named, label, strict=True)]


def brevity(completion_ids, **kwargs):
    return [-len(ids) / 24 for ids in completion_ids]


print(right_label(**examples))

# %% [markdown]
# ## Training
#
# A `Rubric` adds rewards up, with weights. Brevity weighs less, so that a long right answer beats a short wrong one.
#
# A reward teaches only where it differs within a group. Left alone, this model rambles until it is cut off, so every
# answer has the same length and brevity says nothing. Stopping at the first full stop gives it something to compare.
#
# `Run` surrounds the loop: it evaluates before and after, writes metrics and rollouts, and exports the model.

# %%
rubric = Rubric([right_label, brevity], weights=[1.0, 0.5])
tasks = rlkit.Tasks(folder / "train.csv", rubric, system_prompt="Answer with one word.")
held_out = rlkit.Tasks(folder / "test.csv", rubric, system_prompt="Answer with one word.")
sampling = {"num_generations": 8, "max_completion_length": 24, "stop": ["."]}

policy = rlkit.Policy.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
engine = rlkit.LocalEngine(policy)
collector = rlkit.Collector(tasks, engine, prompts_per_step=6, **sampling)
evaluator = rlkit.Evaluator(held_out, engine, **sampling)
learner, advantage = rlkit.Learner(rlkit.GRPOLoss(policy), learning_rate=3e-5), rlkit.GroupAdvantage()

with rlkit.Run(folder / "run", max_steps=8, save_steps=0) as run:
    for batch in run.steps(policy, collector, evaluator, learner=learner):
        run.log(learner.step(advantage(batch)))

# %% [markdown]
# ## Read what was learned
#
# Each reward is logged under its own name, so you can see which one moved. Then read some completions: a rising curve
# does not show that the model does what you meant. Here, giving one label to everything would get `right_label` to
# 0.5, and "it is not an animal" counts as "animal". Look for both: each tells you how to mend the reward.
# `rlkit report FOLDER` puts curves and completions on one page.

# %%
before, after = map(json.loads, (folder / "run/eval.jsonl").read_text().splitlines())
for name in ("reward", "rewards/right_label/mean", "completions/mean_length"):
    print(f"{name}: {before[name]:.2f} -> {after[name]:.2f}")

for prompt, completion in zip(column(batch[::8], "prompt"), column(batch[::8], "completion"), strict=True):
    print(prompt, repr(completion))

# %% [markdown]
# With the two functions in `rewards.py`, the same training needs no script:
#
# ```bash
# rlkit grpo --data train.csv --eval_data test.csv --max_completion_length 24 --stop . \
#     --system_prompt "Answer with one word." \
#     --reward rewards.py:right_label rewards.py:brevity --reward_weights 1 0.5
# ```
#
# ## Check
#
# The first reward can be cheated and the second cannot, in that way. On held-out things, the reward rose and the
# answers got shorter.

# %%
scratch.cleanup()
assert mentions_label(**examples) == [1, 0, 1]
assert right_label(**examples) == [1, 0, 0]
assert after["reward"] > before["reward"] + 0.1
assert after["completions/mean_length"] < 0.8 * before["completions/mean_length"]
