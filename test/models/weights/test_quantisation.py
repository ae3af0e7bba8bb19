import json

import cloudpickle
import pytest
import torch
from engines.test_local import gap, requests
from tiny import gradient, plain_scores, ragged_batch, relative_error, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from rlkit import InputError, Learner, LocalEngine, LoRA, Policy, Reference, SFTLoss
from rlkit.cli.main import main
from rlkit.engines.local import engine as local
from rlkit.engines.local.snapshot import Snapshot

peft, bnb = pytest.importorskip("peft"), pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("quantised")
    tiny_model("qwen2", hidden_size=64, intermediate_size=128, initializer_range=0.1).save_pretrained(root / "whole")
    for bits in ("4bit", "8bit"):
        config = BitsAndBytesConfig(**{f"load_in_{bits}": True})
        model = AutoModelForCausalLM.from_pretrained(root / "whole", quantization_config=config, device_map="cpu")
        model.save_pretrained(root / bits)
    for folder in root.iterdir():
        tiny_tokenizer().save_pretrained(folder)
    return root


def trained(folders, name, **options):
    options = {"dtype": "float32", "device": "cpu", "load_in_4bit": name == "whole"} | options
    policy = Policy.from_pretrained(folders / name, lora=LoRA(4), **options)
    Learner(SFTLoss(policy), 0.01, epochs=2).step(ragged_batch())
    return policy


@pytest.mark.parametrize("name", ["whole", "4bit", "8bit"])
def test_qlora_is_lora_on_the_weights_that_transformers_dequantises(name, folders, tmp_path, monkeypatch):
    policy, batch = trained(folders, name), ragged_batch(seed=1, groups=1)
    policy.save_pretrained(tmp_path / "adapter")
    policy.save_pretrained(tmp_path / "merged", merge=True)
    given = {"quantization_config": policy.causal_lm.config.quantization_config} if name == "whole" else {}
    base = AutoModelForCausalLM.from_pretrained(folders / name, device_map="cpu", dtype="float32", **given).dequantize()
    model = peft.PeftModel.from_pretrained(base.float(), tmp_path / "adapter", is_trainable=True).eval()
    expected = plain_scores(model, batch)[0]
    assert relative_error(gradient(policy, policy(batch).log_prob.sum()), gradient(model, expected.sum())) < 1e-3
    again = Policy.from_pretrained(tmp_path / "adapter", dtype="float32", device="cpu")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    for got in (*(x.log_probs(batch) for x in (policy, Reference(policy), again)), plain_scores(merged, batch)[0]):
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    for packs in (True, False):  # A GPU's engine does not pack.
        monkeypatch.setattr(local, "Snapshot", lambda policy, fast, packs=None, p=packs: Snapshot(policy, fast, p))
        asked = requests()[:2]
        assert max(gap(model, *pair) for pair in zip(asked, LocalEngine(policy).generate(asked), strict=True)) < 1e-3


def test_in_bfloat16_the_backward_pass_keeps_no_expanded_weight(folders, device):
    policy, shapes = trained(folders, "whole", dtype="bfloat16", device=device), set()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.add(tuple(x.shape)) or x, lambda x: x):
        loss = policy(ragged_batch(groups=1)).log_prob.sum()
    assert shapes and not shapes & {(64, 128), (128, 64)}
    assert gradient(policy, loss).any()
    asked = requests()[:2]
    exact = trained(folders, "whole", device=device).model.train()
    drawn = list(zip(asked, LocalEngine(policy).generate(asked), strict=True))
    with exact.disable_adapter():  # The size of a fault. That of rounding depends on the processor.
        without_adapter = max(gap(exact, *pair) for pair in drawn)
    assert max(gap(exact, *pair) for pair in drawn) < without_adapter / 2


@pytest.mark.parametrize("name", ["whole", "8bit"])
def test_it_survives_the_pickling_that_takes_it_to_a_ray_worker(name, folders, tmp_path):
    policy, batch = trained(folders, name), ragged_batch(groups=1)
    torch.save(policy, tmp_path / "policy", pickle_module=cloudpickle)
    again = torch.load(tmp_path / "policy", weights_only=False)
    assert torch.equal(again.log_probs(batch), policy.log_probs(batch))
    assert (
        LocalEngine(again).generate(requests()[:1])[0].log_probs
        == LocalEngine(policy).generate(requests()[:1])[0].log_probs
    )


def test_a_qlora_run_resumes_exactly(folders, tmp_path):
    (data := tmp_path / "rows.jsonl").write_text(
        '{"prompt": "a", "completion": "b"}\n{"prompt": "c", "completion": "d"}'
    )
    flags = f"sft --model {folders / 'whole'} --data {data} --load_in_4bit --lora_r 2 --dtype bfloat16 --device cpu"
    for name, steps in (("whole", "2"), ("half", "1")):
        main([*flags.split(), "--output_dir", str(tmp_path / name), "--max_steps", steps])
    main(["resume", str(tmp_path / "half"), "--max_steps", "2"])
    whole, half = ((tmp_path / name / "final/adapter_model.safetensors").read_bytes() for name in ("whole", "half"))
    assert whole == half


def test_without_an_adapter_it_samples_and_cannot_learn(folders):
    policy = Policy.from_pretrained(folders / "4bit")
    assert LocalEngine(policy).generate(requests()[:1])[0].ids
    with pytest.raises(InputError, match="needs an adapter"):
        Learner(SFTLoss(policy))


def test_another_method_is_refused_at_loading(model_folder, tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    config = json.loads((model_folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "awq"}}))
    with pytest.raises(InputError, match="quantised with awq"):
        Policy.from_pretrained(tmp_path)
