# %% [markdown]
# # An agent on the OpenAI SDK
#
# An agent is a program that calls a model. This one is a plain tool loop, and knows nothing of rlkit. In training, each
# episode gets an endpoint of its own, which records the tokens behind every reply. It needs the package `openai`.
#
# ## The agent
#
# The user asks for the total of an order. The model is too small to work that out, and has a tool for it. As prompts
# for small models often do, the conversation starts with two examples: an easy order, and one that needs the tool. At
# first the model mostly guesses, and training teaches it to call. The agent returns its reward.

# %%
import json
import random
import re
from itertools import islice

import openai

import rlkit

ARGUMENTS = {"type": "object", "properties": {"count": {"type": "integer"}, "price": {"type": "integer"}}}
TOOL = {"type": "function", "function": {"name": "total", "description": "Price an order.", "parameters": ARGUMENTS}}
QUESTION = "What do {} boxes cost at {} each?"

CALL = {"id": "example", "type": "function", "function": {"name": "total", "arguments": '{"count": 567, "price": 89}'}}
EXAMPLES = [
    {"role": "user", "content": QUESTION.format(2, 3)},
    {"role": "assistant", "content": "6"},
    {"role": "user", "content": QUESTION.format(567, 89)},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "example", "content": "50463"},
    {"role": "assistant", "content": "50463"},
]


def total(count=0, price=0, **_):
    return count * price if isinstance(count, int) and isinstance(price, int) else "Error: give two integers."


def solve(task, endpoint):
    client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    messages = EXAMPLES + task.prompt
    while True:
        reply = client.chat.completions.create(model=endpoint.model, messages=messages, tools=[TOOL]).choices[0].message
        if not reply.tool_calls:
            return float(re.findall(r"\d+", reply.content or "") == [task.row["answer"]])
        messages.append(reply)
        for call in reply.tool_calls:
            result = total(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})


# %% [markdown]
# ## Tasks
#
# The loop above has no limit of its own. Past `max_turns`, the SDK raises an error, and the episode ends with 0.

# %%
rng = random.Random(0)
orders = list(zip(rng.sample(range(101, 1000), 148), rng.sample(range(101, 1000), 148), strict=True))
rows = [{"prompt": QUESTION.format(count, price), "answer": str(count * price)} for count, price in orders]
tasks, held_out = rlkit.Tasks(rows[:100], agent=solve), rlkit.Tasks(rows[100:], agent=solve)

policy = rlkit.Policy.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
engine = rlkit.LocalEngine(policy)
limits = {"max_turns": 2, "max_completion_length": 56}
evaluate = rlkit.Evaluator(held_out, engine, **limits)
before, _ = evaluate()
print(f"Held out, at the start: {before['reward']:.0%}")

# %% [markdown]
# ## Training
#
# The loop is that of tutorial 1. The collector starts the server, and closing it stops the server.

# %%
learner, advantage = rlkit.Learner(rlkit.GRPOLoss(policy), learning_rate=2e-5), rlkit.GroupAdvantage()
with rlkit.Collector(tasks, engine, prompts_per_step=3, **limits) as collector:
    for batch in islice(collector, 4):
        learner.step(advantage(batch))
        print(f"Reward: {batch['reward'].nanmean():.2f}")
    after, episodes = evaluate()
print(f"Held out, at the end: {after['reward']:.0%}")

# %% [markdown]
# ## What is trained on
#
# The agent sent its history back as JSON, with the call's arguments written anew. rlkit recognised its own reply there
# and kept the sampled tokens, so both turns are one row. The examples and the tool's result carry no loss.

# %%
row = episodes[int(episodes["reward"].nan_to_num().argmax())]
trained = policy.tokenizer.decode(row["tokens", "id"][row["tokens", "sampled"]])
print(trained)

# %% [markdown]
# ## Check

# %%
assert after["reward"] >= before["reward"] + 0.3
assert row["tokens", "turn"].unique().tolist() == [0, 1, 2]
assert trained.count("<tool_call>") == 1 and "<tool_response>" not in trained
