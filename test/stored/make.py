"""Stores small runs, a batch and a buffer with the rlkit that is on the path.

For a release, run this in a new folder beside it, with that release's checkout and its test/ on PYTHONPATH.
"""

import json
import shutil
from pathlib import Path

from tiny import ragged_batch, tiny_model, tiny_tokenizer

import rlkit
from rlkit.cli.main import main
from rlkit.data import save_batch

COMMON = "--model model --dtype float32 --device cpu --learning_rate 1e-2 --max_steps 2 --prompts_per_step 2"
ONLINE = "--data data.jsonl --reward rewards.py:vowels --num_generations 3 --max_completion_length 6"
RUNS = {
    "grpo": f"{ONLINE} --eval_data data.jsonl --eval_prompts 3 --beta 0.1",
    "expert-iteration": f"{ONLINE} --lora_r 2 --max_uses 3 --min_reward null",
    "sft": "--data data.jsonl --eval_data data.jsonl",
}

shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
tiny_model(**shape).save_pretrained("model")
tiny_tokenizer().save_pretrained("model")
Path("data.jsonl").write_text(
    "".join(json.dumps({"prompt": f"Say {i}", "completion": "a" * i + "é"}) + "\n" for i in range(7))
)
Path("rewards.py").write_text(
    'def vowels(completions, **_):\n    return [sum(c in "aeiouAEIOU" for c in x) for x in completions]\n'
)

third_step = {}
for recipe, flags in RUNS.items():
    main([recipe, *COMMON.split(), *flags.split(), "--output_dir", recipe])
    further = shutil.copytree(recipe, Path("further"))
    main(["resume", str(further), "--max_steps", "3"])
    logs = {path.stem: list(map(json.loads, path.read_text().splitlines())) for path in further.glob("*.jsonl")}
    prompts = sorted({line["prompt"] for line in logs.get("rollouts", []) if line["step"] == 3})
    third_step[recipe] = {"loss": logs["metrics"][-1]["loss"], "prompts": prompts}
    shutil.rmtree(further)
    for path in [*Path(recipe).rglob("README.md"), *Path(recipe).glob(".lock")]:
        path.unlink()
    for path in [Path(recipe, "config.yaml"), *Path(recipe).rglob("adapter_config.json")]:
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
Path("third_step.json").write_text(json.dumps(third_step) + "\n")

batch = rlkit.GroupAdvantage()(ragged_batch())
save_batch(batch, "batch.safetensors")
buffer = rlkit.ReplayBuffer(10, max_uses=2)
buffer.extend(batch)
buffer.sample(3)
buffer.save("buffer.safetensors")
