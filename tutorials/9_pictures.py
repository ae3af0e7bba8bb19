# %% [markdown]
# # Learning from pictures
#
# We teach a 256M-parameter vision-language model to say where a shape is. Then we check that it has learnt to look, and
# not to guess.
#
# ## Rows with pictures
#
# A row has its picture in the column `image`: a PIL image, as here, or a path or bytes. The question is the same in
# every row, so only the picture can tell the answer.

# %%
import random
from itertools import islice

from PIL import Image, ImageDraw

import rlkit
from rlkit.data import column, row_media

SIDES = {"left": (24, 64), "right": (104, 64), "top": (64, 24), "bottom": (64, 104)}
rng = random.Random(0)


def make_row(side):
    image = Image.new("RGB", (128, 128), "white")
    x, y = (centre + rng.randint(-8, 8) for centre in SIDES[side])
    ImageDraw.Draw(image).circle((x, y), rng.randint(10, 15), rng.choice(["red", "green", "blue", "black"]))
    return {"prompt": "Where is the shape: left, right, top or bottom?", "image": image, "answer": side}


def right_side(completions, answer):
    named = [[side for side in SIDES if side in completion.lower()] for completion in completions]
    return [float(sides == [expected]) for sides, expected in zip(named, answer, strict=True)]


train_rows = [make_row(side) for side in list(SIDES) * 6]
test_rows = [make_row(side) for side in list(SIDES) * 6]

# %% [markdown]
# ## The model
#
# The model's own processor turns a picture into tokens. SmolVLM's would scale ours up and cut it into 17 tiles of 64
# tokens. `max_pixels` holds it to one.

# %%
policy = rlkit.Policy.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct", max_pixels=512 * 512)
engine = rlkit.LocalEngine(policy)


def accuracy(rows):
    evaluate = rlkit.Evaluator(rlkit.Tasks(rows, [right_side]), engine, num_generations=8, max_completion_length=8)
    return evaluate()[0]["reward"]


before = accuracy(test_rows)
print(f"Held-out accuracy: {before:.0%}. Guessing gives 25%.")

# %% [markdown]
# ## A batch
#
# A row's tokens have placeholders where its picture stands. The samples of a group share the picture itself: it is
# stored once, and the frozen vision tower encodes it once, for sampling and for every update.

# %%
tasks = rlkit.Tasks(train_rows, [right_side], shuffle=False)  # So each batch has every side twice.
collector = rlkit.Collector(tasks, engine, prompts_per_step=8, num_generations=16, max_completion_length=8)
batch = next(collector)

media = row_media(batch)
print(f"{media[0][0].data} fills positions {media[0][0].start} to {media[0][0].stop} of the first row.")
print(f"{len(batch)} rows have {len({own[0].data for own in media})} pictures.")
print("Answers:", column(batch, "completion")[:4])

# %% [markdown]
# ## Training
#
# The loop is that of tutorial 1. With four possible answers, a model easily settles on one, and its groups then teach
# nothing. So the learning rate warms up, and advantages are divided by the group's mean reward, as in MaxRL: a rare
# right answer weighs more.

# %%
advantage = rlkit.GroupAdvantage("mean")
learner = rlkit.Learner(rlkit.GRPOLoss(policy), learning_rate=2e-5, schedule=rlkit.training.Schedule(warmup_steps=8))

for step, batch in enumerate(islice(collector, 26), 1):
    learner.step(advantage(batch))
    print(f"Step {step}: reward {batch['reward'].mean():.2f}")

after = accuracy(test_rows)
print(f"Held-out accuracy: {before:.0%} -> {after:.0%}")

# %% [markdown]
# ## Does it look?
#
# A model can gain on a task with pictures without seeing them, by learning the answers' format or which is commonest.
# To tell, deal the held-out pictures out to other rows: what is left of the score did not come from the picture.

# %%
pictures = rng.sample([row["image"] for row in test_rows], len(test_rows))
shuffled = accuracy([row | {"image": picture} for row, picture in zip(test_rows, pictures, strict=True)])
print(f"With shuffled pictures: {shuffled:.0%}")

# %% [markdown]
# ## Check
#
# The model answers better on pictures that it has never seen, and only with their help. `rlkit grpo --config shapes`
# trains on the built-in form of this task.

# %%
assert after > before + 0.2
assert shuffled < after - 0.2
