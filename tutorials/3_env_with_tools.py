# %% [markdown]
# # A multi-turn env with tools
#
# The model is asked how much of an item is in stock. The count is drawn anew for each task, so it cannot be
# memorised: the model must call a tool, read the result, and answer in a second turn.
#
# ## The env
#
# An env has two methods. `reset` returns what the model reads first, and `step` answers each of its messages. Every
# episode gets a new instance, so an env may keep state. Its randomness comes from `task.seed`, so that the episodes
# of a group play the same problem and their rewards can be compared.
#
# A tool is a function; its signature and docstring become the schema that the model sees. `ToolEnv` runs the calls,
# and says `done` at the first turn without one. If your tools keep no state and a reward function can score the
# answer, `Tasks(rows, rewards, env=ToolEnv([...]))` is all you need. Here we wrap it.

# %%
import random
import re
from itertools import islice

import rlkit
from rlkit.collectors import ConversationCollector, Conversations
from rlkit.envs import ToolError, check_env
from rlkit.objectives import SFTLoss


class Warehouse:
    def __init__(self):
        self.tool_env = rlkit.ToolEnv([self.stock])
        self.tools = self.tool_env.tools

    def stock(self, item: str) -> int:
        """Count an item."""
        if item != self.item:
            raise ToolError(f"We have no {item}.")  # The model reads this, and may try again.
        return self.count

    def reset(self, task):
        self.item, self.count = task.row["item"], random.Random(task.seed).randint(100, 999)
        return f"How many {self.item} are in stock?"

    async def step(self, message):
        step = await self.tool_env.step(message)
        if not step.done:
            return step
        right = re.findall(r"\d+", message["content"]) == [str(self.count)]
        return rlkit.Step(reward=float(right), done=True)


SEEN = "bolts nails pipes ropes lamps tiles boxes hooks wires doors keys bags hats coats forks mugs"
UNSEEN = "chairs cups pens belts books shoes tables clocks plates bricks towels wheels"
tasks = rlkit.Tasks([{"item": item} for item in SEEN.split()], env=Warehouse)
held_out = rlkit.Tasks([{"item": item} for item in UNSEEN.split()], env=Warehouse)

# %% [markdown]
# `check_env` plays the env without a model, and lists what is wrong with it. It is much quicker than a failed run.

# %%
assert check_env(tasks) == []

policy = rlkit.Policy.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
engine = rlkit.LocalEngine(policy)
limits = {"max_turns": 3, "max_completion_length": 56}
evaluate = rlkit.Evaluator(held_out, engine, temperature=0, **limits)
before, _ = evaluate()
print(f"Held out, at the start: {before['reward']:.0%}")

# %% [markdown]
# ## A warm start
#
# A model this small never finds the call format by chance. All its rewards are 0, and GRPO has nothing to compare. So
# we first show it a few solved episodes, by supervised learning. Only the collector and the loss differ from RL.


# %%
def demonstration(item, count):
    call = {"type": "function", "function": {"name": "stock", "arguments": {"item": item}}}
    messages = [
        {"role": "user", "content": f"How many {item} are in stock?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "stock", "content": str(count)},
        {"role": "assistant", "content": str(count)},
    ]
    return {"messages": messages, "tools": Warehouse().tools}


rng = random.Random(0)
solved = Conversations([demonstration(item, rng.randint(100, 999)) for item in SEEN.split() * 2])
learner = rlkit.Learner(SFTLoss(policy), learning_rate=2e-4)
for batch in islice(ConversationCollector(solved, policy.tokenizer, prompts_per_step=4), 8):
    print(f"Supervised loss: {learner.step(batch)['loss']:.3f}")

# %% [markdown]
# ## Reinforcement learning
#
# The loop is that of tutorial 1. The collector plays the turns; a slow tool would hold up only its own episode. Two
# steps show the mechanics. On a task this easy, the warm start does most of the work.

# %%
collector = rlkit.Collector(tasks, engine, prompts_per_step=2, num_generations=8, **limits)
learner, advantage = rlkit.Learner(rlkit.GRPOLoss(policy), learning_rate=5e-6), rlkit.GroupAdvantage()
for batch in islice(collector, 2):
    learner.step(advantage(batch))
    metrics = rlkit.training.batch_metrics(batch)
    print({name: round(value, 2) for name, value in metrics.items() if name.startswith(("reward", "tools/"))})

after, episodes = evaluate()
print(f"Held out, at the end: {after['reward']:.0%}")

# %% [markdown]
# ## What is trained on
#
# The whole episode is one row of tokens. The model wrote some of them. The rest, the tool's result included, is
# context, and carries no loss: otherwise the model would learn to make up results.

# %%
row = episodes[int(episodes["reward"].argmax())]
ids, sampled = row["tokens", "id"], row["tokens", "sampled"]
whole, trained = policy.tokenizer.decode(ids[: row["length"]]), policy.tokenizer.decode(ids[sampled])
print(whole, "\n\nTrained on:", trained)

# %% [markdown]
# ## Check
#
# The model now looks up items that it was never trained on. Its call is trained on, and the tool's reply is not.

# %%
assert before["reward"] < 0.2
assert after["reward"] >= 0.5
assert "<tool_call>" in trained
assert "<tool_response>" in whole and "<tool_response>" not in trained
