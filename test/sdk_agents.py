"""A scripted Qwen3 with a tool task, for agents that reach it over HTTP."""

import itertools
import re

from published import published_tokenizer
from scripted import ScriptedEngine
from tiny import tiny_model

from rlkit import Collector, Policy, Tasks

QUESTION = "What is 2 + 3?"
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
ADD = {"name": "add", "description": "Add two numbers.", "parameters": PARAMETERS}
CALL = '<tool_call>\n{"name": "add", "arguments": {"a":2,   "b":3}}\n</tool_call>'
"""Spaced as no JSON library would, so that a client which serialises the arguments anew changes them."""


def thinking(thought, answer):
    return f"<think>\n{thought}\n</think>\n\n{answer}"


def adds(prompt):
    """Calls ``add``, and then says its result."""
    if results := re.findall(r"<tool_response>\n(.*?)\n</tool_response>", prompt):
        return thinking("Done.", f"It is {results[-1]}.")
    return thinking("I should add.", CALL)


def qwen(reply=adds, context=2048, engine=ScriptedEngine):
    model = tiny_model(vocab_size=300, max_position_embeddings=context, num_hidden_layers=1, eos_token_id=None)
    return engine(Policy(model, published_tokenizer("qwen3")), reply)


def collect(tasks, engine, **settings):
    """One batch, of which every trained turn is checked against what the engine read and wrote."""
    settings = {"prompts_per_step": 1, "num_generations": 1, "max_completion_length": 600} | settings
    with Collector(tasks, engine, **settings) as collector:
        batch = next(iter(collector))
    drawn = [(list(request.prompt), generation.ids) for request, generation in engine.answered]
    for turn in trained_turns(batch):
        drawn.remove(turn)
    return batch


def play(agent, engine=None, rewards=(), **settings):
    """The batch of an agent's episodes. An assertion that fails in the agent fails the test."""
    return collect(Tasks([{"prompt": QUESTION}], rewards, agent=agent), engine or qwen(), **settings)


def trained_turns(batch):
    """The context and the ids of each."""
    turns = (batch["tokens", "turn"] * batch["tokens", "sampled"]).tolist()
    for ids, row in zip(batch["tokens", "id"].tolist(), turns, strict=True):
        start = 0
        for turn, run in itertools.groupby(row):
            end = start + len(list(run))
            if turn:
                yield ids[:start], ids[start:end]
            start = end


def trained_texts(batch):
    return [published_tokenizer("qwen3").decode(ids).removesuffix("<|im_end|>") for _, ids in trained_turns(batch)]


def prompts(engine):
    return [engine.policy.tokenizer.decode(request.prompt) for request, _ in engine.answered]
