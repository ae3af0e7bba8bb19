# %% [markdown]
# # Self-play
#
# In Nim, two players take 1 or 2 stones in turn, and whoever takes the last one wins. One model plays both sides, and
# is told nothing but who won. We measure it against a fixed opponent, which it never meets in training.
#
# ## The game
#
# A player is a function from the number of stones to a move. The model's is one call in a fresh context. Its reply is
# begun for it, so that a move is a single token. This agent runs in the process, and needs no HTTP.

# %%
import functools
import random
from itertools import cycle, islice

import rlkit


def ask(endpoint, stones):
    question = {"role": "user", "content": f"You may take 2 stones or 1. There are {stones}."}
    start = {"role": "assistant", "content": f"With {stones} stones, I take "}
    answer = endpoint.chat([question, start], max_tokens=1)["content"]
    return int(answer) if answer in ("1", "2") else None


def first_player_wins(stones, players):
    for seat in cycle([0, 1]):
        move = players[seat](stones)
        if move is None or move > stones:  # An illegal move loses.
            return seat == 1
        stones -= move
        if not stones:
            return seat == 0


# %% [markdown]
# ## Roles
#
# Each side is a role, and the agent returns a reward for each. The first player can always force a win from these
# piles, so one baseline for both sides would praise all its moves and blame all the other's. Each role has its own.


# %%
def self_play(task, endpoint):
    players = [functools.partial(ask, endpoint.as_role(role)) for role in ("first", "second")]
    won = first_player_wins(task.row["stones"], players)
    return {"first": won, "second": not won}


def against_chance(task, endpoint):
    rng = random.Random(task.seed)
    players = [functools.partial(ask, endpoint), lambda stones: rng.randint(1, min(stones, 2))]
    return first_player_wins(task.row["stones"], players)


piles = [{"stones": stones} for stones in (2, 4, 5)]
policy = rlkit.Policy.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
engine = rlkit.LocalEngine(policy)
evaluate = rlkit.Evaluator(rlkit.Tasks(piles * 64, agent=against_chance), engine)
before, _ = evaluate()
print(f"Wins against chance, at the start: {before['reward']:.0%}")

# %% [markdown]
# ## Training
#
# The mean reward says little here, since one side's gain is the other's loss. Progress shows only against the fixed
# opponent. Large groups cost little here: the games share their few prompts, and each is computed once.

# %%
collector = rlkit.Collector(rlkit.Tasks(piles, agent=self_play), engine, prompts_per_step=3, num_generations=32)
learner, advantage = rlkit.Learner(rlkit.GRPOLoss(policy), learning_rate=2e-5), rlkit.GroupAdvantage()
for batch in islice(collector, 8):
    learner.step(advantage(batch))
    print(f"The first player wins {rlkit.training.batch_metrics(batch)['rewards/first/mean']:.0%}")

after, _ = evaluate()
print(f"Wins against chance, at the end: {after['reward']:.0%}")

# %% [markdown]
# ## Check

# %%
assert after["reward"] >= before["reward"] + 0.2
assert set(rlkit.data.column(batch, "role")) == {"first", "second"}
