"""That the benchmarks run, and that their two sides do the same work. Nothing here looks at a time."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from tiny import gradient, relative_error

from rlkit import GroupAdvantage, GRPOLoss, Policy
from rlkit.data import from_rows

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"
pytestmark = pytest.mark.slow


@pytest.fixture
def problems(tmp_path):
    rows = [{"question": f"How much is {i} and {'one more ' * (i % 4)}?", "answer": f"#### {i}"} for i in range(20)]
    (tmp_path / "problems.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "problems.jsonl"


def test_a_step_has_the_gradient_of_trls_on_the_same_completions(problems, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import measure
    import trl_side
    import workloads

    case = measure.Case("trl_side", "tiny", "float32", 1, str(problems), workloads.SMALL, "cpu", micro_batch=2)
    rows, gradients = [], []

    def recorded(prompts, completion_ids, reward=workloads.spread_reward, **_):
        rewards = reward(completion_ids)
        for i, ids in enumerate(completion_ids):
            prompt = case.processor.apply_chat_template(prompts[i], add_generation_prompt=True)["input_ids"]
            tokens = {"id": prompt + ids, "sampled": [False] * len(prompt) + [True] * len(ids)}
            rows.append({"tokens": tokens, "group": i // 2, "reward": rewards[i]})
        return rewards

    class Capture(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.append(gradient(model))

    monkeypatch.setattr(workloads, "spread_reward", recorded)
    trainer = trl_side.make_trainer(case, torch.float32, str(tmp_path), callbacks=[Capture()])
    trainer.args.max_grad_norm = 0
    policy = Policy(workloads.load_model("tiny", torch.float32, "cpu"))
    policy.model.load_state_dict(copy.deepcopy(trainer.model.state_dict()))
    trainer.train()
    loss = GRPOLoss(policy)(GroupAdvantage()(from_rows(rows)))["loss_objective"]
    assert relative_error(gradient(policy, loss), gradients[0]) < 1e-4


@pytest.mark.parametrize("name", ["tiny", "tiny-update"])
def test_both_sides_work_on_as_many_tokens(name, problems, tmp_path):
    results = tmp_path / "results.json"
    flags = [f"--workloads={name}", "--steps=2", "--peer_steps=2", f"--data={problems}", f"--results={results}"]
    subprocess.run([sys.executable, BENCHMARKS / "compare.py", *flags], check=True)
    (rows,) = json.loads(results.read_text()).values()
    assert rows[name]["rlkit"]["sampled"] == rows[name]["peer"]["sampled"] == 16
