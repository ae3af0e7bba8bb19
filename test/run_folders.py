"""Folders of runs, written by hand."""

import json
import math
import random

HOSTILE = '</script><!--<script>window.hit=1</script><img src=x onerror="window.hit=1"><a href="x">a</a> &amp; $data'


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def write_run(folder, metrics=(), rollouts=(), evaluations=(), config="max_steps: 100\n"):
    write_lines(folder / "run.json", [{"version": 1, "recipe": "grpo"}])
    (folder / "config.yaml").write_text(config, "utf-8")
    for name, records in {"metrics": metrics, "rollouts": rollouts, "eval": evaluations}.items():
        if records:
            write_lines(folder / f"{name}.jsonl", records)
    return folder


def episode(step, group, reward, completion, **fields):
    tokens = completion.replace(" ", "\0 ").split("\0")
    return {
        "step": step,
        "group": group,
        "reward": reward,
        "stop_reason": "stop",
        "prompt": f"Question {group}",
        "completion": completion,
        "rewards": {"right": reward},
        "tokens": tokens,
        "log_probs": [-(i % 6) for i in range(len(tokens))],
    } | fields


def tool_turns(expression, result):
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": expression}}}
    return [
        {"role": "assistant", "content": "Let me see.", "reasoning_content": "A sum.", "tool_calls": [call]},
        {"role": "tool", "name": "calculator", "content": result},
        {"role": "assistant", "content": f"It is {result}."},
    ]


def agent_episode(step, group, won, first=False, **fields):
    """A solver that branches and starts a new context, and a judge with a call that is not trained."""
    prompt = f"<|im_start|>system\nUse tools.<|im_end|>\n<|im_start|>user\nQuestion {group}<|im_end|>\n"
    tool = ["<tool", "_call>", '{"name": "look"}', "</tool_call>", "<|im_end|>"]
    said = [tool, ["Left", " it", " is"], ["Right", " ", "", "😀"], ["Summed", " up"]]
    calls = [
        {"input": prompt} if first else {"base": 0, "shared": len(prompt), "input": ""},
        {"parent": 1, "input": "<tool_response>a door</tool_response>"},
        {"parent": 1, "input": "<tool_response>a wall</tool_response>"},
        {"base": 1, "shared": prompt.index("<|im_start|>user"), "input": "Sum up.", "role": "judge"},
        {"input": "Rate it.", "role": "judge", "trained": False, "output": "Fine."},
    ]
    for turn, (call, tokens) in enumerate(zip(calls, [*said, []], strict=True), 1):
        call |= {"turn": turn, "listed": len(tokens), "input_length": 10 * turn, "output_length": len(tokens) or 2}
        call.setdefault("role", "solver")
    group_of = {"group_size": 16, "group_mean": 0.25, "group_min": 0, "group_max": 1}
    roles = {
        role: {"reward": x, "training": {"reward": x, "advantage": x - 0.25} | group_of}
        for role, x in (("solver", won), ("judge", 1 - won))
    }
    tokens = [token for some in said for token in some]
    tree = {"calls": calls, "num_calls": 5, "tokens": tokens, "log_probs": [-(i % 5) for i in range(len(tokens))]}
    return episode(step, group, won, "Summed up", roles=roles, step_episodes=64, **tree) | fields


def write_long_run(folder, steps=10_000, episodes=4, words=50):
    """``grad_norm`` has one spike, of 99."""
    draw = random.Random(0).random
    metrics = [
        {"step": step, "reward": 1 - math.exp(-3 * step / steps) + (draw() - 0.5) / 5, "step_time": 3.5}
        | {"grad_norm": 99 if step == 4321 else draw(), "time/collect": 1 + draw(), "time/update": 1}
        | {f"group{i % 6}/metric{i}": draw() for i in range(35)}
        for step in range(1, steps + 1)
    ]
    one = episode(0, 0, 0.0, " ".join(["word"] * words))
    rollouts = (
        one | {"step": step, "group": step, "reward": i % 2} for step in range(1, steps + 1) for i in range(episodes)
    )
    evaluations = [
        {"step": x["step"], "reward": x["reward"], "reward_low": x["reward"] - 0.1, "reward_high": x["reward"] + 0.1}
        for x in metrics[99::100]
    ]
    return write_run(folder, metrics, rollouts, evaluations, f"max_steps: {steps}\n")
